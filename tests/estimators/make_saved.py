"""Writes a tiny saved model for each backbone: `python -m tests.estimators.make_saved`.

Run it when the format version rises. A released version's models are never made again, since they
stand for the ones on users' disks.
"""

import json
from pathlib import Path

from klink_fast import KLinkClassifier, KLinkRegressor, TodyNetClassifier
from klink_fast.estimators.saving import FORMAT_VERSION
from tests.estimators.support import easy, engines, outputs, tiny

SAVED = Path(__file__).parent / "saved"
MODELS = {
    "todynet": (TodyNetClassifier, {"members": 2}),
    "fcstgnn": (KLinkRegressor, {}),
    "hiercorrpool": (KLinkClassifier, {"backbone": "hiercorrpool"}),
    "hagcn": (KLinkClassifier, {"backbone": "hagcn"}),
}


def inputs(backbone):
    return engines()[:2] if MODELS[backbone][0] is KLinkRegressor else easy()


def main():
    for backbone, (kind, parameters) in MODELS.items():
        X, y = inputs(backbone)
        model = tiny(kind, epochs=60, learning_rate=1e-2, **parameters).fit(X, y)
        folder = SAVED / f"v{FORMAT_VERSION}" / backbone
        model.save(folder)
        (folder / "README.md").unlink()
        (folder / "expected.json").write_text(json.dumps(outputs(model, X[:4]).tolist()) + "\n")


if __name__ == "__main__":
    main()
