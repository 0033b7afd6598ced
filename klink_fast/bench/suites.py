"""The lists of rows, with the project's speed targets."""

import math
import random
from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any

from klink_fast.bench.rows import NEVER_SLOWER, NO_SHAPE, Row, Shape, Target
from klink_fast.errors import InputError

PEMS = Shape(963, 144, 16, 7, "PEMS-SF")
DUCKS = Shape(1345, 270, 16, 5, "DuckDuckGeese")
WIDE = (PEMS, DUCKS)
MIDDLE = (
    Shape(144, 62, 16, 2, "FaceDetection"),
    Shape(61, 405, 16, 2, "Heartbeat"),
    Shape(64, 3000, 16, 2, "MotorImagery"),
    Shape(6, 17984, 16, 5, "EigenWorms"),
)
NATOPS = Shape(24, 51, 16, 6, "NATOPS")
FINGERS = Shape(28, 50, 16, 2, "FingerMovements")
FD002 = Shape(14, 50, 100, 1, "FD002")
HAR = Shape(9, 128, 100, 6, "HAR")

#: For each reader, the shape of a file of about half a million readings.
FILES = {
    **dict.fromkeys(("ts", "arff", "npz", "parquet"), Shape(12, 100, 400)),
    **dict.fromkeys(("csv", "comma-csv", "long-csv", "log-csv"), Shape(12, 100, 400)),
    "ucr": Shape(1, 500, 1000),
    "cmapss": Shape(24, 200, 100),
    "uci-har": Shape(9, 128, 400),
    "wisdm": Shape(3, 1000, 150),
    "isruc": Shape(10, 6000, 10),
}

OPS = ("topk", "pool", "dygin", "edge-mse", "info-nce", "graph-block")
LAYERS = ("dropin-embedding", "dropin-linear", "dropin-gin", "dropin-gcn", "dropin-pool")

#: Each workload's cost in plain PyTorch, roughly and in FLOPs: for a reading, for a reading and a
#: sensor, and for a pair of sensors in a case. It only bounds the random shapes.
COSTS = {
    "todynet-step": (1e6, 8e3, 0),
    "klink-fcstgnn-step": (2e5, 0, 1e5),
    "topk": (0, 0, 0),
    "pool": (0, 0, 5e3),
    "dygin": (8e4, 400, 0),
    "edge-mse": (0, 0, 1e4),
    "info-nce": (0, 0, 1e4),
    "graph-block": (0, 0, 6e4),
    "todynet-inference": (4e5, 3e3, 0),
    "dropin-todynet-step": (1e6, 8e3, 0),
    "fcstgnn-step": (2e5, 0, 8e4),
    "fcstgnn-inference": (8e4, 0, 3e4),
    "klink-todynet-step": (1e6, 8e3, 1e4),
    "dropin-embedding": (0, 0, 0),
    "dropin-linear": (8e4, 0, 0),
    "dropin-gin": (1e5, 400, 0),
    "dropin-gcn": (1e5, 400, 0),
    "dropin-pool": (8e4, 2e3, 0),
}
BUDGETS = {"cpu": 4e10, "cuda": 4e12}
SUITES = ("gpu", "cpu", "interfaces", "random")
HEADLINE = 4


def _row(workload: str, shape: Shape, precision: str, *targets: Target, **options: Any) -> Row:
    peers = (Target(1, "untied"),) if workload == "topk" else ()
    return Row(workload, shape, precision, options, (targets or NEVER_SLOWER) + peers)


def _patches(shape: Shape) -> dict[str, int]:
    return {"patch_length": 12 if shape.name == PEMS.name else 27, "hidden_dim": 16}


def gpu_rows() -> Iterator[Row]:
    """Every target on a GPU, the most important first. The first `HEADLINE` make the headline."""
    yield from (_row("todynet-step", s, "bf16", Target(4, memory=0.5)) for s in WIDE)
    for shape in WIDE:
        yield _row("klink-fcstgnn-step", shape, "bf16", Target(5, memory=0.25), **_patches(shape))
    for shape in WIDE:
        slots = shape.length // _patches(shape)["patch_length"]
        yield _row("todynet-inference", shape, "bf16", Target(4, memory=0.5))
        yield _row("todynet-step", shape, "tf32", Target(3, memory=0.5))
        yield _row("topk", shape, "tf32", Target(5))
        yield _row("pool", shape, "tf32", Target(3))
        yield _row("dygin", shape, "bf16", Target(3))
        yield _row("dygin", shape, "bf16", Target(3), layout="model")
        yield _row("edge-mse", shape, "bf16", Target(10, memory=0.1))
        yield _row("info-nce", shape, "bf16", Target(3, memory=0.1))
        yield _row("graph-block", shape, "bf16", Target(1.5, "flex", 1), slots=slots)
        yield _row("klink-todynet-step", shape, "bf16", Target(1 / 1.15, "bare"))
    yield from (_row("todynet-step", s, "bf16", Target(2, memory=1)) for s in MIDDLE)
    yield from (_row("klink-fcstgnn-step", s, "bf16", Target(1.5)) for s in (FD002, HAR))
    yield from _small_rows(Target(ms=0.5, against="eager"))
    for shape in WIDE:
        targets = Target(4, memory=0.5), Target(4, side="compiled")
        yield _row("dropin-todynet-step", shape, "bf16", *targets)
        yield _row("fcstgnn-inference", shape, "bf16", **_patches(shape))
    for sensors, length, slots, kernels in (
        (400, 192, 8, [11, 3, 3]),
        (777, 100, 1, [9, 5, 3]),
        (2000, 72, 3, [11, 3, 3]),
    ):
        shape, target = Shape(sensors, length, 16), Target(3, memory=0.5)
        yield _row("todynet-step", shape, "bf16", target, slots=slots, kernel_sizes=kernels)
    yield _row("todynet-step", PEMS, "bf16", Target(4, memory=0.5), convolution="gcn")
    yield _row("todynet-step", Shape(5000, 144, 16), "bf16")
    yield from (_row(layer, PEMS, "fp32") for layer in LAYERS)
    yield _row("todynet-epoch", PEMS, "bf16", Target(1 / 1.1, "bare"))
    first_step = Target(first_ms=30_000, against="eager")
    yield _row("todynet-fit", PEMS, "fp32", first_step, cases=16, tests=0, epochs=1)
    runs = Target(8, "eager"), Target(20, "eager", side="ten-seeds")
    yield _row("todynet-fit", NATOPS, "fp32", *runs, cases=180, tests=180, epochs=2000)
    yield _row("klink-fit", FD002, "fp32", *runs, cases=41_000, tests=259, epochs=50)
    yield _row("todynet-fit", PEMS, "fp32", runs[0], cases=267, tests=173, epochs=50)


def cpu_rows() -> Iterator[Row]:
    """About ten minutes on two cores."""
    pems, ducks = (shape._replace(batch=1) for shape in WIDE)
    yield from (_row("todynet-step", s, "fp32", Target(2, "eager", 1)) for s in (pems, ducks))
    yield from (_row("klink-fcstgnn-step", s, "fp32", **_patches(s)) for s in (pems, ducks))
    for shape in (pems, ducks):
        yield _row("todynet-inference", shape, "fp32")
        yield from (_row(op, shape, "fp32") for op in OPS)
        yield _row("dygin", shape, "fp32", layout="model")
    for workload in ("dropin-todynet-step", "klink-todynet-step", *LAYERS):
        yield _row(workload, pems, "fp32")
    yield _row("fcstgnn-inference", pems, "fp32", **_patches(pems))
    yield from (_row("todynet-step", s._replace(batch=2), "fp32") for s in MIDDLE[:2])
    yield from _small_rows(*NEVER_SLOWER)
    yield _row("todynet-inference", NATOPS._replace(batch=256), "fp32")
    yield _row("todynet-fit", NATOPS, "fp32", cases=180, tests=180, epochs=8)
    yield _row("klink-fit", FD002, "fp32", cases=10_000, tests=259, epochs=4)


def _small_rows(prediction: Target) -> Iterator[Row]:
    """The papers' own sizes, called as plainly as eager PyTorch is."""
    for workload in ("todynet-step", "dropin-todynet-step", "klink-todynet-step"):
        yield _row(workload, NATOPS, "fp32")
    yield _row("todynet-inference", NATOPS, "fp32")
    for workload in ("fcstgnn-step", "klink-fcstgnn-step", "fcstgnn-inference"):
        yield from (_row(workload, shape, "fp32") for shape in (FD002, HAR))
    yield _row("dropin-fcstgnn-step", FD002, "fp32")
    for shape in (FD002, FINGERS):
        yield from (_row(op, shape, "fp32", **_dense(op)) for op in OPS)
    yield from (_row(layer, NATOPS, "fp32") for layer in LAYERS)
    yield _row("todynet-predict", NATOPS._replace(batch=1), "fp32", prediction)
    yield from (
        _row("klink-predict", s._replace(batch=1), "fp32", prediction) for s in (FD002, HAR)
    )


def interface_rows() -> Iterator[Row]:
    """What surrounds the networks, at a usual size and then at ten times that size."""
    yield Row("process-help", NO_SHAPE, targets=(Target(ms=500, against="ours"),))
    yield Row("process-import", NO_SHAPE, targets=())
    yield from (Row(f"process-import-{what}", NO_SHAPE) for what in ("dropin", "estimators"))
    yield Row("process-predict", NATOPS._replace(batch=180))
    for shape in (NATOPS, Shape(240, 51, 16)):
        yield from (Row(workload, shape) for workload in ("model-save", "model-load"))
    usual = {
        "todynet-predict": NATOPS,
        "todynet-transform": NATOPS,
        "klink-predict": FD002,
        "klink-transform": HAR,
        "model-report": Shape(12, 40, 100),
        **{f"read-{name}": shape for name, shape in FILES.items()},
    }
    for workload, shape in usual.items():
        targets = () if workload == "model-report" else NEVER_SLOWER
        for cases in (shape.batch, 10 * shape.batch):
            yield Row(workload, shape._replace(batch=cases), targets=targets)
    for name in ("ts", "csv", "comma-csv", "parquet"):
        yield Row(f"read-{name}", PEMS._replace(batch=40))


def _dense(op: str) -> dict[str, bool]:
    """A small graph has no thin factors, and the models keep it dense."""
    return {"factored": False} if op in ("topk", "pool", "dygin") else {}


def random_rows(count: int, seed: int, device: str) -> Iterator[Row]:
    """The workloads in turn, on 2 to 3,000 sensors, 8 to 20,000 steps and 1 to 512 cases.

    Sizes are even in their logarithms, and are drawn again until they fit the budget of `device`,
    "cpu" or "cuda". On a GPU every other round is in bf16.
    """
    draws = random.Random(seed)

    def size(low: int, high: int) -> int:
        return round(math.exp(draws.uniform(math.log(low), math.log(high))))

    for index, workload in enumerate(islice(cycle(COSTS), count)):
        reading, neighbour, pair = COSTS[workload]
        cost = math.inf
        while cost > BUDGETS[device]:
            sensors, length, batch = size(2, 3000), size(8, 20_000), size(1, 512)
            cost = batch * sensors * (length * (reading + neighbour * sensors) + pair * sensors)
        half = device == "cuda" and index // len(COSTS) % 2
        options = _dense(workload) if sensors < 128 else {}
        yield _row(workload, Shape(sensors, length, batch), "bf16" if half else "fp32", **options)


def own_rows(shape: Shape, precision: str, everything: bool) -> list[Row]:
    """The two papers' models on the user's shape; with `everything`, each op and layer too."""
    models = ("todynet-step", "todynet-inference", "klink-fcstgnn-step", "fcstgnn-inference")
    return [_row(workload, shape, precision) for workload in (COSTS if everything else models)]


def suite(name: str, device: str, count: int = 54, seed: int = 0) -> list[Row]:
    """The rows of a suite in `SUITES`; for the other arguments see `random_rows`."""
    if name not in SUITES:
        raise InputError(f"suite is {name!r}, but must be one of {SUITES}.")
    if name != "random":
        return list({"gpu": gpu_rows, "cpu": cpu_rows, "interfaces": interface_rows}[name]())
    if count < 1:
        raise InputError(f"count is {count}, but must be 1 or more.")
    return list({row.name: row for row in random_rows(count, seed, device)}.values())
