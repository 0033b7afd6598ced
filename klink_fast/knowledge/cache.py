"""Prompt features on disk, so that a language model reads each prompt once.

A source (model, revision and pooling) has a folder of shards. A shard appears by one rename and is
never changed, so a kill loses only the prompts in hand, and processes need no lock. Shards and
exports are the same kind of safetensors file.
"""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from klink_fast.errors import InputError
from klink_fast.paths import cache_folder

FORMAT = "klink_fast prompt features 1"


class Source(NamedTuple):
    """What, beside its text, decides a prompt's features."""

    model: str
    revision: str
    pooling: str


class Shard(NamedTuple):
    """The features, (texts, width), of some texts; `commit` is what the revision then meant."""

    source: Source
    commit: str
    texts: list[str]
    features: Tensor


def lookup(source: Source, texts: Sequence[str]) -> tuple[str | None, dict[str, Tensor]]:
    """The commit that the cache holds for `source`, if any, and those of `texts` that it has.

    A branch can move. Features of two commits never mix: the one with more of `texts` is taken.
    """
    wanted = set(texts)
    found: dict[str, dict[str, Tensor]] = {}
    for shard in _shards(_folder(source)):
        rows = found.setdefault(shard.commit, {})
        for row, text in enumerate(shard.texts):
            if text in wanted:
                rows[text] = shard.features[row]
    return max(found.items(), key=lambda item: len(item[1]), default=(None, {}))


def store(shard: Shard) -> None:
    """Add `shard` to the cache."""
    folder = _folder(shard.source)
    folder.mkdir(parents=True, exist_ok=True)
    _write(folder / f"{digest([shard.commit, shard.texts])}.safetensors", [shard])


def export_cache(path: str | os.PathLike[str]) -> int:
    """Write every cached prompt to the new file `path`, and return how many there are."""
    path = Path(path).expanduser()
    if path.exists():
        raise InputError(f"{path} exists already. Export to a new file.")
    shards = list(_shards(cache_folder("prompts")))
    if not shards:
        raise InputError("The prompt cache is empty. Fit a K-Link model first, for one epoch.")
    try:
        _write(path, shards)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from error
    return sum(len(shard.texts) for shard in shards)


def import_cache(path: str | os.PathLike[str]) -> int:
    """Add the prompts that `export_cache` wrote to this machine's cache, and return how many."""
    shards = _read(Path(path).expanduser())
    for shard in shards:
        store(shard)
    return sum(len(shard.texts) for shard in shards)


def digest(value: object) -> str:
    """A file name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _folder(source: Source) -> Path:
    return cache_folder("prompts") / digest(source)


def _shards(folder: Path) -> Iterator[Shard]:
    for path in sorted(folder.rglob("*.safetensors")):
        # A damaged shard is only a miss: its prompts are encoded again.
        with suppress(InputError):
            yield from _read(path)


def _read(path: Path) -> list[Shard]:
    try:
        with safe_open(path, "pt") as file:
            entries = json.loads((file.metadata() or {})[FORMAT])
            shards = [
                Shard(Source(*source), commit, texts, file.get_tensor(str(number)))
                for number, (source, commit, texts) in enumerate(entries)
            ]
        if any(s.features.shape[:-1] != (len(s.texts),) for s in shards):
            raise ValueError("its texts and features differ in number")
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a whole export of the prompt cache ({error}).") from error
    return shards


def _write(path: Path, shards: list[Shard]) -> None:
    tensors = {
        str(n): shard.features.to(torch.float32).contiguous() for n, shard in enumerate(shards)
    }
    entries = json.dumps([[shard.source, shard.commit, shard.texts] for shard in shards])
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(save(tensors, {FORMAT: entries}))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
