"""A frozen Hugging Face text model. No prompt is ever padded, so none can affect another."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import torch
from huggingface_hub.errors import GatedRepoError
from torch import Tensor

from klink_fast.errors import InputError, UnavailableError

# Causal models whose positions come from `position_ids` alone, so that prompts can share a prefix.
PREFIX_SHARING = ("gpt2", "llama", "qwen2", "qwen3")
TREE_TOKENS = 256
BATCH_TOKENS = 2048
HUB_SECONDS = 10

# The prompts of a batch, the model's arguments, and where each prompt's tokens are in its output.
Batch = tuple[list[int], dict[str, Tensor], Tensor | list[list[int]]]


class LanguageModel:
    """The model `name` at `revision`, or the one in the folder `name`."""

    def __init__(self, name: str, revision: str, device: torch.device, progress: bool) -> None:
        self.name, self.commit, self.device = name, revision, device
        hub_fault = ""
        try:
            options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
            if not Path(name).is_dir():
                hub_fault = _ask_hub(name, revision)
                local = bool(hub_fault)
                file = hub.hf_hub_download(
                    name, "config.json", revision=revision, local_files_only=local
                )
                self.commit = Path(file).parent.name
                options |= {"revision": self.commit, "local_files_only": local}
            self.tokenizer, self.model = _load(name, options, progress)
        except Exception as error:  # transformers and the Hub's client raise dozens of kinds.
            raise UnavailableError(
                f"The language model {name!r} cannot be loaded: {hub_fault or _first_line(error)}. "
                "text_encoder must name a Hugging Face text model, or a folder that holds one, "
                "with safetensors weights and no code of its own. With no network, bring the "
                "prompts' features along: see klink_fast.knowledge.export_cache."
            ) from error
        self.model.to(device).eval()

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        """Each text's tokens; refused if they do not fit the model's context."""
        positions = getattr(self.model.config, "max_position_embeddings", None) or 0
        context = min(size for size in (positions, self.tokenizer.model_max_length) if size > 0)
        tokens = self.tokenizer(texts, verbose=False)["input_ids"]
        for text, row in zip(texts, tokens, strict=True):
            if not 0 < len(row) <= context:
                shown = text if len(text) < 100 else f"{text[:50]} ... {text[-45:]}"
                raise InputError(
                    f"The prompt {shown!r} has {len(row)} tokens, but {self.name!r} reads 1 to "
                    f"{context}. Reword the task, the name or the description."
                )
        return tokens

    @torch.no_grad()
    def encode(
        self, tokens: list[list[int]], pooling: str, advance: Callable[[int], None]
    ) -> Tensor:
        """(prompts, width) features. `advance` is told how many prompts each batch finished."""
        shares = self.model.config.model_type in PREFIX_SHARING
        found: dict[int, Tensor] = {}
        for prompts, arguments, members in _trees(tokens) if shares else _equal_lengths(tokens):
            with torch.autocast(self.device.type, enabled=False):
                on_device = {key: value.to(self.device) for key, value in arguments.items()}
                hidden = self.model(**on_device).last_hidden_state.flatten(0, 1).cpu()
            for prompt, member in zip(prompts, members, strict=True):
                states = hidden[member]
                found[prompt] = states.mean(0) if pooling == "mean" else states[-1].clone()
            advance(len(prompts))
        return torch.stack([found[prompt] for prompt in range(len(tokens))])


def _equal_lengths(tokens: list[list[int]]) -> Iterator[Batch]:
    by_length = defaultdict(list)
    for prompt, row in enumerate(tokens):
        by_length[len(row)].append(prompt)
    for length, prompts in by_length.items():
        size = max(1, BATCH_TOKENS // length)
        for first in range(0, len(prompts), size):
            batch = prompts[first : first + size]
            ids = torch.tensor([tokens[prompt] for prompt in batch])
            arguments = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            yield batch, arguments, torch.arange(ids.numel()).view_as(ids)


def _trees(tokens: list[list[int]]) -> Iterator[Batch]:
    """Prompts merged into prefix trees, each one sequence in which a token sees its ancestors.

    A sensor's prompts differ only in their last words, so about two tokens of each are new.
    """
    waiting = sorted(range(len(tokens)), key=tokens.__getitem__, reverse=True)
    while waiting:
        nodes: dict[tuple[int, int], int] = {}  # (parent, token) -> node
        paths: dict[int, list[int]] = {}
        room = TREE_TOKENS + len(tokens[waiting[-1]])
        while waiting and len(nodes) < room:
            prompt, node = waiting.pop(), -1
            paths[prompt] = []
            for token in tokens[prompt]:
                node = nodes.setdefault((node, token), len(nodes))
                paths[prompt].append(node)
        sees = torch.eye(len(nodes), dtype=torch.bool)
        for (parent, _), node in nodes.items():
            if parent >= 0:
                sees[node] |= sees[parent]
        arguments = {
            "input_ids": torch.tensor([[token for _, token in nodes]]),
            "position_ids": sees.sum(1)[None] - 1,
            "attention_mask": torch.where(sees, 0.0, -torch.inf).float()[None, None],
        }
        yield list(paths), arguments, list(paths.values())


def _ask_hub(name: str, revision: str) -> str:
    """Why the Hub does not serve the model, or "". One try: a download retries for minutes."""
    try:
        url = hub.hf_hub_url(name, "config.json", revision=revision)
        hub.get_hf_file_metadata(url, timeout=HUB_SECONDS)
    except GatedRepoError:
        return "it is gated, so accept its licence on the Hub and run `hf auth login`"
    except Exception as error:
        return f"it is not on this machine, and the Hub did not serve it ({_first_line(error)})"
    return ""


def _load(name: str, options: dict[str, Any], progress: bool) -> tuple[Any, Any]:
    """The tokenizer, and the part of the model that reads text."""
    import transformers

    with _quiet(transformers.logging, progress):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
        model, report = transformers.AutoModel.from_pretrained(
            name, use_safetensors=True, dtype=torch.float32, output_loading_info=True, **options
        )
    # transformers makes up whatever a checkpoint lacks, which would pass for knowledge.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("it has no tokenizer")
    unread = ("pooler.", "decoder.")
    if lacking := sorted(key for key in report["missing_keys"] if not key.startswith(unread)):
        raise ValueError(f"its weights lack {lacking[0]}")
    if hasattr(model, "text_model"):
        model = model.text_model
    elif hasattr(model, "decoder") and hasattr(model, "encoder"):
        model = model.encoder
    if getattr(model, "main_input_name", "input_ids") != "input_ids":
        raise ValueError(f"it reads {model.main_input_name}, not text")
    return tokenizer, model


@contextmanager
def _quiet(logging: Any, progress: bool) -> Iterator[None]:
    """Hide the report on the heads that are not loaded, and the bars unless they are wanted."""
    verbosity, hides_bars = logging.get_verbosity(), logging.is_progress_bar_enabled() > progress
    logging.set_verbosity_error()
    if hides_bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if hides_bars:
            logging.enable_progress_bar()


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(". ")
