"""From a name or a folder to the files of its training and test parts."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path

from klink_fast.data.download import UEA_SETS, fetch
from klink_fast.data.files import bare_name
from klink_fast.data.messages import listing
from klink_fast.errors import InputError

# Where a set comes in several formats, the first is read.
_SUFFIXES = (".ts", ".tsv", ".npz", ".npy", ".pt", ".parquet", ".csv", ".arff", ".txt")
_PART = re.compile(r"(?i)(?:(.*)[_-])?(train|test|valid)(?:_(FD\d+))?")
_COMPANION = re.compile(r"(?i)y|subject|.*Dimension\d+")

Parts = dict[str, Path]


def set_name(path: Path) -> str:
    """NATOPS for `NATOPS_TRAIN.ts.xz`, and for `NATOPS/X_train.pt`."""
    stem = bare_name(path).stem
    match = _PART.fullmatch(stem)
    name = (match[3] or match[1] or "") if match else stem
    return path.absolute().parent.name if name.lower() in ("", "x") else name


def locate(source: str | os.PathLike[str], folder: str | os.PathLike[str] | None) -> Parts:
    """The path of "train", and of "test" if there is one. A single file is its own "train"."""
    path = Path(source).expanduser()
    if path.is_file():
        return {"train": path}
    is_name = re.fullmatch(r"[\w -]+", str(source))
    if path.is_dir():
        sets = _sets_under(path, depth=1)
        if len(sets) > 1:
            raise InputError(
                f"The folder holds the data sets {listing(sets)}. Give one's file, "
                "or its name with this folder as folder=...."
            )
        if sets:
            return sets.popitem()[1]
        # A run's output folder may well bear its data set's name.
        if not is_name or _uea_name(str(source)) is None:
            raise InputError(
                "The folder holds no data set, such as NAME_TRAIN.ts, train.csv or X_train.pt."
            )
    if not is_name:
        raise InputError("There is no such file or folder.")
    return _named(str(source), folder or os.environ.get("KLINK_FAST_DATA"))


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def _uea_name(name: str) -> str | None:
    return next((known for known in UEA_SETS if _key(known) == _key(name)), None)


def sets_in_folder(folder: str | os.PathLike[str]) -> dict[str, Parts]:
    """The "train" and "test" paths of each data set in a data folder. Nothing is downloaded."""
    if not (root := Path(folder).expanduser()).is_dir():
        raise InputError(f"The data folder {root} does not exist.")
    sets: dict[str, Parts] = {}
    for inner in _folders(root, depth=2):
        sets = _sets_in(inner) | sets
    return sets


def _named(name: str, folder: str | os.PathLike[str] | None) -> Parts:
    sets = sets_in_folder(folder) if folder else {}
    for found, parts in sets.items():
        if _key(found) == _key(name):
            return parts
    if known := _uea_name(name):
        return _sets_in(fetch(known))[known]
    close = get_close_matches(name, list({*sets, *UEA_SETS}), n=1)
    where = f"in {folder}" if folder else "in a data folder (folder=... or KLINK_FAST_DATA)"
    raise InputError(
        f"There is no such file, and no data set of that name {where} or in the UEA archive."
        + (f" Did you mean {close[0]}?" if close else "")
    )


def _folders(root: Path, depth: int) -> Iterator[Path]:
    yield root
    for path in sorted(root.iterdir()) if depth else ():
        if path.is_dir() and not path.name.startswith((".", "__")) and os.access(path, os.R_OK):
            yield from _folders(path, depth - 1)


def _sets_under(root: Path, depth: int) -> dict[str, Parts]:
    """The folder's own sets or, as archives often unpack, those of the folders in it."""
    if sets := _sets_in(root):
        return sets
    found = [item for inner in _folders(root, depth) for item in _sets_in(inner).items()]
    if len(dict(found)) < len(found):
        return {str(parts["train"]): parts for _, parts in found}
    return dict(found)


def _sets_in(folder: Path) -> dict[str, Parts]:
    if (folder / "ExtractedChannels").is_dir():
        return {"ISRUC": {"train": folder}}
    if (folder / "train" / "Inertial Signals").is_dir():
        return {"UCI-HAR": {s: folder / s for s in ("train", "test") if (folder / s).is_dir()}}
    if (folder / "Inertial Signals").is_dir():
        return {"UCI-HAR": {"train": folder}}

    sets: dict[str, Parts] = defaultdict(dict)
    files = [p for p in folder.iterdir() if bare_name(p).suffix.lower() in _SUFFIXES]
    for path in sorted(files, key=lambda p: (_SUFFIXES.index(bare_name(p).suffix.lower()), p)):
        match = _PART.fullmatch(bare_name(path).stem)
        if path.name.startswith(".") or not path.is_file():
            continue
        if is_wisdm(path):
            sets["WISDM"].setdefault("train", path)
        elif match and not _COMPANION.fullmatch(match[1] or ""):
            sets[set_name(path)].setdefault(match[2].lower(), path)
    for parts in sets.values():
        # TodyNet's folders call the test set X_valid.
        if (valid := parts.pop("valid", None)) and valid.name.lower().startswith("x_"):
            parts.setdefault("test", valid)
    return {name: parts for name, parts in sets.items() if "train" in parts}


def is_wisdm(path: Path) -> bool:
    return bool(re.fullmatch(r"(?i)WISDM_a[rt].*_raw\.txt", bare_name(path).name))
