import csv
import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from klink_fast.errors import InputError, UnavailableError
from klink_fast.training import Cases, DivergedError, Recipe, Run, fit, fit_many
from tests.training.support import (
    CPU,
    EVERYTHING,
    Crash,
    arrays,
    assert_same,
    at_step,
    cases,
    crash,
    full_run,
    interrupt,
    klink,
    plain,
)

RESUME = replace(CPU, resume=True)
EACH_STEP = replace(RESUME, checkpoint_seconds=0)
NAME = "checkpoint.safetensors"


@pytest.fixture(scope="module")
def unbroken():
    return fit(full_run(), CPU)


def header(folder):
    with safetensors.safe_open(folder / NAME, "pt") as file:
        return json.loads(file.metadata()["klink_fast"])


def assert_logs_hold(folder, history):
    with (folder / "metrics.csv").open() as file:
        rows = [{name: float(value) for name, value in row.items()} for row in csv.DictReader(file)]
    assert rows == history
    events = EventAccumulator(str(folder)).Reload().Scalars("validation_loss")
    assert [event.step for event in events] == [row["epoch"] for row in history]
    assert [e.value for e in events] == pytest.approx([row["validation_loss"] for row in history])


@settings(max_examples=12)
@given(st.integers(0, 11), st.booleans())
def test_a_run_that_crashes_at_any_step_resumes_exactly(tmp_path_factory, unbroken, step, often):
    folder = tmp_path_factory.mktemp("run")
    with pytest.raises(Crash):
        fit(full_run(at_step(step, crash), folder=folder), EACH_STEP if often else CPU)
    if often and step:
        assert header(folder)["progress"]["step"] == step
    result = fit(full_run(folder=folder), RESUME)
    assert_same(result, unbroken)
    assert_logs_hold(folder, result.history)


@pytest.mark.parametrize("step", [0, 2, 7, 11])
def test_ctrl_c_saves_every_run_where_it_stands(tmp_path, unbroken, step):
    runs = [full_run(folder=tmp_path / name) for name in "ab"]
    stopped = replace(runs[1], build=at_step(step, interrupt))
    with pytest.raises(KeyboardInterrupt):
        fit_many([runs[0], stopped], replace(CPU, at_once=2))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert [header(run.folder)["progress"]["step"] for run in runs] == [step + 1] * 2
    for result in fit_many(runs, RESUME):
        assert_same(result, unbroken)


@pytest.mark.parametrize(
    ("run", "step"),
    [
        (Run(plain, cases(6), Recipe(epochs=110, schedule="plateau")), 45),
        (full_run(recipe=Recipe(epochs=60, batch_size=32, rate=0.1, patience=8)), 7),
        (full_run(klink, recipe=replace(EVERYTHING, epochs=2)), 4),
    ],
)
def test_the_schedule_patience_and_klinks_heads_resume_too(tmp_path, run, step):
    def build():
        model, steps = run.build(), iter(range(10**6))
        gradient_comes = next(model.parameters()).register_hook
        gradient_comes(lambda _: interrupt() if next(steps) == step else None)
        return model

    with pytest.raises(KeyboardInterrupt):
        fit(replace(run, build=build, folder=tmp_path), CPU)
    assert not header(tmp_path)["progress"]["finished"]
    assert_same(fit(replace(run, folder=tmp_path), RESUME), fit(run, CPU))


KILLED_WHILE_SAVING = """
import os, signal, sys, torch
from dataclasses import replace
from klink_fast.training import fit
from tests.training.support import CPU, full_run

torch.set_num_threads(int(sys.argv[2]))
saves = iter(range(1, 99))
os.fsync = lambda _: next(saves) == 5 and os.kill(os.getpid(), signal.SIGKILL)
fit(full_run(folder=sys.argv[1]), replace(CPU, checkpoint_seconds=0))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_sigkill_in_the_middle_of_a_save_loses_one_step(tmp_path, unbroken):
    command = [sys.executable, "-c", KILLED_WHILE_SAVING, tmp_path, str(torch.get_num_threads())]
    child = subprocess.run(command, cwd=Path(__file__).parents[2], timeout=300)
    assert child.returncode == -signal.SIGKILL
    assert list(tmp_path.glob(".*.partial"))
    assert header(tmp_path)["progress"]["step"] == 4
    assert_same(fit(full_run(folder=tmp_path), RESUME), unbroken)
    assert not list(tmp_path.glob(".*.partial"))


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, unbroken, monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    build = at_step(4, lambda: monkeypatch.setattr(os, "fsync", no_space))
    with pytest.raises(UnavailableError, match="No space left"):
        fit(full_run(build, folder=tmp_path), EACH_STEP)
    monkeypatch.undo()
    assert not list(tmp_path.glob(".*.partial"))
    assert header(tmp_path)["progress"]["step"] == 4
    assert_same(fit(full_run(folder=tmp_path), RESUME), unbroken)


def test_nan_weights_never_replace_a_good_checkpoint(tmp_path):
    x, y = arrays(21)
    x[np.random.default_rng([0, 1]).permutation(21)[8]] = np.nan
    with pytest.raises(DivergedError, match="step 3"):
        fit(Run(plain, Cases(x, y), Recipe(batch_size=4), folder=tmp_path), EACH_STEP)
    assert header(tmp_path)["progress"]["step"] == 2


def test_a_finished_run_resumes_with_no_step(tmp_path, unbroken):
    fit(full_run(folder=tmp_path), CPU)
    assert_same(fit(full_run(at_step(0, crash), folder=tmp_path), RESUME), unbroken)


def test_a_used_folder_is_refused_before_any_run_starts_unless_overwritten(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    fit(full_run(folder=tmp_path), CPU)
    before = (tmp_path / NAME).read_bytes()
    with pytest.raises(InputError, match="already holds a run"):
        fit_many([full_run(at_step(0, crash)), full_run(folder=tmp_path)], CPU)
    with pytest.raises(Crash):
        fit(full_run(at_step(0, crash), folder=tmp_path), replace(CPU, overwrite=True))
    assert (tmp_path / NAME).read_bytes() == before
    shorter = full_run(recipe=Recipe(epochs=2), folder=tmp_path)
    assert_logs_hold(tmp_path, fit(shorter, replace(CPU, overwrite=True)).history)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_someone_elses_log_is_not_replaced_by_resuming(tmp_path):
    (tmp_path / "metrics.csv").write_text("theirs")
    with pytest.raises(InputError, match="already holds a run"):
        fit(full_run(folder=tmp_path), RESUME)
    with pytest.raises(UnavailableError, match="Cannot use the folder"):
        fit(full_run(folder=tmp_path / "metrics.csv"), CPU)


def test_two_live_runs_cannot_share_a_folder(tmp_path):
    second = at_step(0, lambda: fit(full_run(folder=tmp_path), replace(CPU, overwrite=True)))
    with pytest.raises(InputError, match="Another run is using"):
        fit(full_run(second, folder=tmp_path), CPU)
    with pytest.raises(InputError, match="give each its own"):
        fit_many([full_run(folder=tmp_path), full_run(folder=f"{tmp_path}/.")], CPU)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 4}, "seed was 3 and is now 4"),
        ({"recipe": replace(EVERYTHING, rate=0.5)}, "rate was 0.01 and is now 0.5"),
        ({"train": cases(21, 9)}, "the train cases differ"),
        ({"validation": None}, "the validation cases differ"),
        ({"settings": {"widths": (4, 7)}}, r"widths was \[4, 6\] and is now \[4, 7\]"),
        ({"settings": {"widths": (4, 6), "graph": "none"}}, "graph was None and is now 'none'"),
        ({"build": lambda: plain(4)}, "differ in model/7.weight"),
    ],
)
def test_the_checkpoint_of_another_run_is_refused(tmp_path, changes, message):
    run = full_run(folder=tmp_path, settings={"widths": (4, 6)})
    fit(run, CPU)
    with pytest.raises(InputError, match=message):
        fit(replace(run, **changes), RESUME)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "damaged"),
        (lambda data: data[:-9], "damaged"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "damaged"),
        (lambda data: safetensors.torch.save({"weight": torch.ones(1)}), "no checkpoint"),
        (lambda data: data.replace(b'version\\": 1', b'version\\": 9'), "format 9.*Upgrade"),
    ],
)
def test_a_damaged_or_newer_checkpoint_is_refused(tmp_path, damage, message):
    fit(full_run(folder=tmp_path), CPU)
    (tmp_path / NAME).write_bytes(damage((tmp_path / NAME).read_bytes()))
    with pytest.raises(InputError, match=message):
        fit(full_run(folder=tmp_path), RESUME)


def format_1_run(folder):
    """The run whose checkpoint, taken after its fifth step, is kept here. Do not change it."""
    x = torch.arange(80.0).reshape(10, 2, 4) * 7 % 11 - 5
    data = Cases(x, torch.arange(10) % 2)
    recipe = Recipe(
        epochs=4,
        batch_size=4,
        rate=0.05,
        weight_decay=0.01,
        decoupled=True,
        schedule="cosine",
        warmup=0.1,
        averaging=0.5,
        select="loss",
    )

    def build():
        return torch.nn.Sequential(
            torch.nn.BatchNorm1d(2), torch.nn.Flatten(), torch.nn.Linear(8, 2)
        )

    return Run(build, data, recipe, validation=data, seed=1, folder=folder, settings={"a": 1})


def test_a_checkpoint_of_format_1_still_resumes(tmp_path):
    shutil.copy(Path(__file__).with_name("checkpoint_v1.safetensors"), tmp_path / NAME)
    saved = header(tmp_path)["progress"]["history"]
    history = fit(format_1_run(tmp_path), RESUME).history
    assert history[:1] == saved
    want = [0.683319, 0.650119, 0.632445, 0.624513]
    assert [row["validation_loss"] for row in history] == pytest.approx(want, rel=1e-4)
