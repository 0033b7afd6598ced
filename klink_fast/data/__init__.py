"""Readers and descriptions of data sets."""

from klink_fast.data.dataset import Dataset
from klink_fast.data.description import Description, load_description
from klink_fast.data.locate import sets_in_folder
from klink_fast.data.reader import demo_data, has_test, read, read_split
from klink_fast.data.windows import Windows

__all__ = [
    "Dataset",
    "Description",
    "Windows",
    "demo_data",
    "has_test",
    "load_description",
    "read",
    "read_split",
    "sets_in_folder",
]
