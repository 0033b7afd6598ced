"""`klink-fast doctor`."""

from klink_fast.cli.console import say


def doctor() -> None:
    """Say which backends run here, and why the others do not. It may build the extension."""
    from klink_fast.estimators.diagnosis import findings

    for part, works, detail in findings():
        say(f"{part:<16} {'yes' if works else 'no':<4} {detail}")
