"""Two real processes under torchrun, with gloo on loopback. This file is also their program."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch.nn.parallel import DistributedDataParallel

from klink_fast.dropin.todynet import GNNStack
from klink_fast.errors import InputError
from klink_fast.nn.norm import share_statistics
from klink_fast.training import Recipe, fit, fit_many, from_main, is_main_process
from tests.training.support import (
    CPU,
    Crash,
    arrays,
    at_step,
    cases,
    crash,
    figures,
    full_run,
    klink,
    plain,
    todynet,
    under_klink,
    without_dropout,
)

MODELS = {
    "plain": plain,
    "todynet": todynet,
    "fcstgnn_under_klink": klink,
    "todynet_under_klink": lambda: under_klink(todynet()),
}
RECIPE = Recipe(epochs=2, batch_size=8, rate=1e-2, weight_decay=0.1, clip=1.0, averaging=0.5)


def exact_run(name):
    """Its last batch splits 3 + 2, and its 7 watched cases 4 + 3."""
    return full_run(lambda: without_dropout(MODELS[name]()).double(), recipe=RECIPE)


def gnn_stack(wrap=lambda model: model, share=slice(None)):
    """The drop-in model after three steps of an ordinary loop."""
    torch.manual_seed(0)
    model = GNNStack("dyGIN2d", 2, 2, 0.2, [3, 3], 4, 4, 6, 12, 3, 3, dropout=0.0).double()
    share_statistics(model)
    wrapped, optimiser = wrap(model), torch.optim.SGD(model.parameters(), lr=0.1)
    for seed in range(3):
        x, y = (torch.from_numpy(array[share]) for array in arrays(8, seed))
        optimiser.zero_grad()
        F.cross_entropy(wrapped(x[:, None].double()), y).backward()
        optimiser.step()
    return model


def refusal(run):
    with pytest.raises(InputError) as caught:
        fit(run, CPU)
    return str(caught.value)


def main(out):
    facts = {"drawn": from_main(os.getpid()), "main": is_main_process()}
    rank = dist.get_rank()

    def save(name, model):
        state = {key: value.clone().contiguous() for key, value in model.state_dict().items()}
        save_file(state, out / f"{name}{rank}")

    results = fit_many(map(exact_run, MODELS), replace(CPU, at_once=2))
    for name, result in zip(MODELS, results, strict=True):
        save(name, result.model)
        facts[name] = figures(result)
    facts["altered"] = any("forward" in vars(module) for module in results[0].model.modules())

    # As on two machines, each process sees a folder of its own.
    run = full_run(folder=out / f"run{rank}")
    with pytest.raises(Crash):
        fit(replace(run, build=at_step(7, crash)), replace(CPU, checkpoint_seconds=0))
    facts["used"] = refusal(run)
    save("resumed", fit(run, replace(CPU, resume=True)).model)
    save("unbroken", fit(full_run(), CPU).model)
    facts["seed"] = refusal(full_run(seed=rank))
    facts["data"] = refusal(full_run(train=cases(21, rank)))

    save("gnn_stack", gnn_stack(DistributedDataParallel, slice(4 * rank, 4 * rank + 4)))
    (out / f"facts{rank}").write_text(json.dumps(facts))


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    subprocess.run(
        [*torchrun, *address, "-m", "tests.training.test_processes", folder],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
        check=True,
        timeout=600,
    )
    return folder


def facts(out):
    return [json.loads((out / f"facts{rank}").read_text()) for rank in range(2)]


def assert_both_hold(out, name, want, tolerance):
    first, second = (load_file(out / f"{name}{rank}") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, dict(want), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", MODELS)
def test_two_processes_give_the_run_of_one(out, name):
    alone = fit(exact_run(name), CPU)
    # Adam divides gradients that are pure rounding, 1e-16, by its epsilon, 1e-8.
    assert_both_hold(out, name, alone.model.state_dict(), 1e-8)
    for seen in facts(out):
        for row, want in zip(seen[name], figures(alone), strict=True):
            assert row == pytest.approx(want, rel=1e-7)


def test_the_drop_in_model_trains_under_plain_ddp(out):
    assert_both_hold(out, "gnn_stack", gnn_stack().state_dict(), 1e-10)


def test_only_the_main_process_writes_and_all_resume_exactly(out):
    assert_both_hold(out, "resumed", load_file(out / "unbroken0"), 0)
    assert (out / "run0/metrics.csv").exists()
    assert not (out / "run1").exists()


def test_every_process_hears_of_a_refusal(out):
    for seen in facts(out):
        assert "already holds a run" in seen["used"]
        assert "differ in seed" in seen["seed"]
        assert "differ in the train cases" in seen["data"]


def test_the_processes_know_their_places_and_leave_the_model_plain(out):
    first, second = facts(out)
    assert first["drawn"] == second["drawn"]
    assert (first["main"], second["main"]) == (True, False)
    assert not first["altered"]


if __name__ == "__main__":
    main(Path(sys.argv[1]))
