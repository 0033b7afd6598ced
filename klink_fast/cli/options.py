"""Arguments and options that several commands take."""

import json
from typing import Annotated, Any

import typer

from klink_fast.errors import InputError


def reading(help: str, *names: str, **others: Any) -> Any:
    """An option of the reader, listed with its kin."""
    return typer.Option(*names, help=help, rich_help_panel="Reading the data", **others)


Run = Annotated[str, typer.Argument(help="A run's folder, or a model's id on the Hub.")]
Data = Annotated[
    str, typer.Argument(help="A file, a folder, or a data set's name.", metavar="DATA")
]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda, or the like of cuda:1.")]
Resume = Annotated[bool, typer.Option("--resume", help="Continue the run in --out.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the run in --out.")]
TextEncoder = Annotated[
    str | None,
    typer.Option(help="K-Link's Hugging Face model, by name or folder.", show_default="GPT-2"),
]

DataFolder = Annotated[
    str | None, reading("Where named data sets lie.", show_default="$KLINK_FAST_DATA")
]
Format = Annotated[str | None, reading("ts, arff, ucr, arrays, table, cmapss ...")]
Step = Annotated[int | None, reading("Steps from one window to the next.")]
Delimiter = Annotated[str | None, reading("The character between a table's fields.")]
Decimal = Annotated[str | None, reading("The decimal mark: a point or a comma.")]
DateFormat = Annotated[str | None, reading("Such as %d/%m/%Y %H:%M.")]
Encoding = Annotated[str | None, reading("The text's encoding, if not UTF-8.")]


def keywords(flag: str, pairs: list[str] | None) -> dict[str, Any] | None:
    """NAME=VALUE pairs as a dictionary. A value is JSON, numbers with commas, or else text."""
    parsed = {}
    for pair in pairs or ():
        name, equals, text = pair.partition("=")
        if not equals:
            raise InputError(f"{flag} is {pair!r}, but must be NAME=VALUE.")
        parsed[name.strip().replace("-", "_")] = _value(text.strip())
    return parsed or None


def _value(text: str) -> Any:
    # Python's spellings are as likely as JSON's, and the text "False" would count as true.
    spelt = {"true": "true", "false": "false", "None": "null"}
    for candidate in (spelt.get(text.lower(), spelt.get(text, text)), f"[{text.strip('(),')}]"):
        try:
            return json.loads(candidate)
        except ValueError:
            continue
    return text
