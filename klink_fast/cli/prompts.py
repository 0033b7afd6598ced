"""Carrying the prompt cache to a machine that cannot download a language model."""

from pathlib import Path
from typing import Annotated

import typer

from klink_fast.cli.console import say


def export_prompts(file: Annotated[Path, typer.Argument(help="A new file.")]) -> None:
    """Write the language model's cached prompt features to one file."""
    from klink_fast.knowledge import export_cache

    say(f"Wrote {export_cache(file)} prompts to {file}")


def import_prompts(file: Annotated[Path, typer.Argument(help="From export-prompts.")]) -> None:
    """Add exported prompt features to this machine's cache, to train K-Link offline."""
    from klink_fast.knowledge import import_cache

    say(f"Added {import_cache(file)} prompts to the cache.")
