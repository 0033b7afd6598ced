"""What commands print. Users' text goes out as it is, never as markup or terminal codes."""

import functools
import os
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import typer

from klink_fast.errors import KLinkError

FIGURES = {
    "accuracy": "accuracy {:.4f}",
    "macro_f1": "macro-F1 {:.4f}",
    "rmse": "RMSE {:.5g}",
    "score": "Score {:.5g}",
}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
# The library's messages name keywords, which are flags here.
_FLAGS = {
    r"\b(label|case|group|time)=False": r"--\1 none",
    r"\bcontinuous=True": "--regression",
    r"\bcontinuous=False": "--classification",
    r"\b(format|label|case|group|time|sensors?|value|ignore|window|step|delimiter|decimal|encoding)"
    r"=(?=\.\.\.|['\"]|\d+, but)": r"--\1 ",
    r"\bdate_format\b": "--date-format",
    r"\bfolder=\.\.\.": "--data-folder ...",
}


def say(text: str, *, error: bool = False) -> None:
    """Print a line. Under torchrun only the first process does, unless it is an error."""
    if error or is_first_process():
        typer.echo(_CONTROL.sub(lambda match: ascii(match[0])[1:-1], text), err=error)


def is_first_process() -> bool:
    return "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("RANK", "0") == "0"


def figures(values: Mapping[str, Any], spread: Mapping[str, float] | None = None) -> str:
    """Such as "accuracy 0.9500, macro-F1 0.9496"."""
    return ", ".join(
        form.format(values[name]) + (f" ± {spread[name]:.2g}" if spread else "")
        for name, form in FIGURES.items()
        if name in values
    )


def telling(values: Mapping[str, Any], estimator: Any) -> dict[str, Any]:
    """`values` less C-MAPSS's Score, which is an absurd number for any other target."""
    turbofans = estimator.reading_.get("format") == "cmapss"
    return {name: value for name, value in values.items() if turbofans or name != "score"}


def _tell(kind: str, message: object) -> None:
    text = str(message)
    for keyword, flag in _FLAGS.items():
        text = re.sub(keyword, flag, text)
    say(f"{kind}: {text}", error=True)


def reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    """`command`, with a warning or a cause that the user can mend shown as one plain message."""

    @functools.wraps(command)
    def guarded(*args: Any, **kwargs: Any) -> None:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: _tell("Note", message)
                command(*args, **kwargs)
        except BrokenPipeError:
            raise  # A reader such as `head` has had enough, and Typer ends quietly.
        except (KLinkError, OSError) as error:
            _tell("Error", error)
            raise typer.Exit(1) from None

    return guarded
