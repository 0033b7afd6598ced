"""Train TodyNet and its reference over several seeds, and compare their curves.

    python -m benchmarks.todynet_curves [--seeds 4] [--epochs 8] [--planted-sensors 300]

One task is BasicMotions. The other is noise, with a sine in a tenth of the sensors whose frequency
gives the class. Dropout is on, and the two draw other masks from one seed. It prints the mean and
the deviation over the seeds of each epoch's training loss, and of the last epoch's test accuracy.
"""

import argparse
import itertools

import numpy as np

from klink_fast import models, reference
from klink_fast.data import demo_data
from klink_fast.training import Cases, Options, Recipe, Run, fit


def basic_motions():
    train, test = demo_data()
    classes = np.unique(train.y)
    mean, deviation = train.X.mean((0, 2), keepdims=True), train.X.std((0, 2), keepdims=True)
    return [((part.X - mean) / deviation, classes.searchsorted(part.y)) for part in (train, test)]


def planted(sensors, cases=48, length=48):
    random = np.random.default_rng(0)
    y = np.arange(2 * cases) % 4
    x = random.normal(size=(2 * cases, sensors, length))
    phase = random.uniform(0, 2 * np.pi, (2 * cases, 1))
    x[:, ::10] += np.sin(phase + 0.4 * (1 + y[:, None]) * np.arange(length))[:, None]
    return [(x[part].astype("float32"), y[part]) for part in (slice(cases), slice(cases, None))]


def curves(model, data, widths, precision, arguments):
    """For each seed, the losses and then the accuracy."""
    (x, y), test = data
    recipe = Recipe(epochs=arguments.epochs, batch_size=8, rate=3e-3, precision=precision)

    def build():
        return model(*x.shape[1:], 4, widths=widths, dropout=0.3)

    for seed in range(arguments.seeds):
        run = Run(build, Cases(x, y), recipe, watch=Cases(*test), seed=seed)
        history = fit(run, Options(progress=False)).history
        yield [*(row["loss"] for row in history), history[-1]["watch_accuracy"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--planted-sensors", type=int, default=300)
    parser.add_argument("--planted-widths", type=int, nargs=3, default=(16, 32, 64))
    arguments = parser.parse_args()
    # Both are large enough for the layers to be reordered.
    tasks = {
        "BasicMotions": (basic_motions(), (64, 128, 256)),
        "planted": (planted(arguments.planted_sensors), arguments.planted_widths),
    }
    for task, precision in itertools.product(tasks, ("float32", "bfloat16")):
        for package in (reference, models):
            runs = np.array(list(curves(package.TodyNet, *tasks[task], precision, arguments)))
            cells = map("{:.3f} ± {:.3f}".format, runs.mean(0), runs.std(0, ddof=1))
            print(task, precision, package.__name__, *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
