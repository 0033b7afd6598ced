"""The figures that others have published. README.md, beside this file, credits them."""

from pathlib import Path

import pandas as pd

_FOLDER = Path(__file__).parent
#: The methods whose figures come from other libraries, not from TodyNet's paper.
PEERS = ["MR-Hydra", "HIVE-COTE 2", "ROCKET", "CIF", "ConvTran", "InceptionTime"]


def uea_accuracy() -> pd.DataFrame:
    """Test accuracy, with a row for each of TodyNet's 26 sets and a column for each method."""
    return pd.read_csv(_FOLDER / "uea.csv", index_col="dataset")


def paper_figures(paper: str) -> pd.DataFrame:
    """A paper's own figures, by (dataset, variant), with a column for each metric."""
    if paper == "klink":
        return pd.read_csv(_FOLDER / "klink.csv", index_col=["dataset", "variant"])
    accuracy = uea_accuracy()["TodyNet"].to_frame("accuracy")
    return accuracy.assign(variant="default").set_index("variant", append=True)
