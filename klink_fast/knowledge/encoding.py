"""Texts to features: from the cache where it has them, and else from the language model."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor

from klink_fast.errors import InputError
from klink_fast.knowledge import cache

DEFAULT_TEXT_ENCODER = "openai-community/gpt2"
POOLINGS = ("mean", "last")
SHARD_PROMPTS = 1024


def encode(
    texts: Sequence[str],
    text_encoder: str | os.PathLike[str] = DEFAULT_TEXT_ENCODER,
    *,
    pooling: str = "mean",
    device: torch.device | str = "cpu",
    progress: bool = True,
) -> Tensor:
    """A frozen language model's features of `texts`: (texts, width), float32, on the CPU.

    Args:
        texts: at least one.
        text_encoder: a model on the Hugging Face Hub, as "name" or "name@revision", or a folder.
        pooling: "mean" of the tokens' last hidden states, or the "last" token's.
        device: where the language model runs, if it must.
        progress: whether to show progress bars.
    """
    if pooling not in POOLINGS:
        raise InputError(f"pooling is {pooling!r}, but must be 'mean' or 'last'.")
    if isinstance(texts, str) or not len(texts):
        raise InputError(f"texts is {texts!r}, but must be a list of at least one text.")
    source = cache.Source(*_identify(text_encoder), pooling)
    commit, found = cache.lookup(source, texts)
    missing = sorted(set(texts) - found.keys())
    if missing:
        # A run must draw the same random numbers with a cold cache as with a warm one.
        with torch.random.fork_rng(devices=[]):
            found |= _encode_and_store(missing, source, commit, torch.device(device), progress)
    return torch.stack([found[text] for text in texts])


def _identify(text_encoder: str | os.PathLike[str]) -> tuple[str, str]:
    """The model and its revision. A folder's revision changes whenever one of its files does."""
    if not isinstance(text_encoder, str | os.PathLike) or not str(text_encoder).strip():
        raise InputError(f"text_encoder is {text_encoder!r}, but must be a name or a folder.")
    folder = Path(text_encoder).expanduser()
    if folder.is_dir():
        files = [(file.name, file.stat()) for file in sorted(folder.iterdir()) if file.is_file()]
        stamps = [(name, status.st_size, status.st_mtime_ns) for name, status in files]
        return str(folder.resolve()), cache.digest(stamps)
    if not isinstance(text_encoder, str) or folder.is_absolute() or text_encoder.startswith("."):
        raise InputError(f"text_encoder is {str(text_encoder)!r}, but there is no such folder.")
    name, _, revision = text_encoder.partition("@")
    return name, revision or "main"


def _encode_and_store(
    texts: list[str], source: cache.Source, commit: str | None, device: torch.device, progress: bool
) -> dict[str, Tensor]:
    # Imported here, so that a warm cache needs no transformers.
    from klink_fast.knowledge.language_model import LanguageModel

    model = LanguageModel(source.model, commit or source.revision, device, progress)
    tokens = model.tokenize(texts)
    found: dict[str, Tensor] = {}
    with Progress(console=Console(stderr=True), transient=True, disable=not progress) as bar:
        task = bar.add_task(f"Encoding {len(texts):,} prompts", total=len(texts))
        for first in range(0, len(texts), SHARD_PROMPTS):
            part = slice(first, first + SHARD_PROMPTS)
            features = model.encode(tokens[part], source.pooling, lambda n: bar.advance(task, n))
            found.update(zip(texts[part], features, strict=True))
            try:
                cache.store(cache.Shard(source, model.commit, texts[part], features))
            except OSError as error:
                warnings.warn(
                    f"The prompt cache cannot be written ({error.strerror}), so the next run will "
                    "encode these prompts again. KLINK_FAST_CACHE names another folder.",
                    stacklevel=3,
                )
    return found
