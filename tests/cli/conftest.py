import pytest
from typer.testing import CliRunner

from klink_fast.cli import app


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """`cli(line, *more)` runs a command in an empty folder, and insists on its exit status."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")

    def run(line, *more, status=0):
        result = CliRunner().invoke(app, [*line.split(), *map(str, more)], catch_exceptions=False)
        assert status in (None, result.exit_code), result.output
        return result

    return run
