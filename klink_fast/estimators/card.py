"""The README.md of a saved model, which the Hugging Face Hub shows as its card."""

from typing import Any

# Only numbers and the library's own names go in, so no text of the user's can become markup.
_CARD = """\
---
library_name: klink_fast
tags:
- time-series
- graph-neural-network
---

# {estimator}

This model takes {sensors} sensors over {length} time steps and predicts {predicts}.

| Setting | Value |
|---|---|
| Backbone | {backbone} |
| Members | {members} |
| Training cases | {cases} |
| Epochs | {epochs} |
| Scaling of the input | {scaling} |

`config.json` holds the sensors' names, the labels and every setting. Give the model raw readings:
it scales them itself, and needs no language model.

```python
import klink_fast

model = klink_fast.load("this folder, or its id on the Hub")
model.predict(X)  # X is (cases, {sensors}, {length})
```
"""


def model_card(config: dict[str, Any]) -> str:
    """The card of the model that `config` describes."""
    classes, settings = config["target"].get("classes"), config["settings"]
    return _CARD.format(
        estimator=config["estimator"],
        predicts="one number" if classes is None else f"one of {len(classes)} classes",
        epochs=settings["training"]["epochs"],
        **config["input"],
        **{name: settings[name] for name in ("backbone", "members", "cases", "scaling")},
    )
