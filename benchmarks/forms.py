"""Compare forms of TodyNet's graph, forms of K-Link, or the backbones, on training data only.

    python -m benchmarks.forms graph NATOPS [--seeds 3]
    python -m benchmarks.forms knowledge FD002 [--share 0.1]
    python -m benchmarks.forms backbone FD002

Each seed holds out a third of the training engines, subjects or cases. Every form trains one
network on `share` of the rest, by the default recipe, and is scored on that third. The table gives
its mean, and its paired difference from the first form with a 95% interval. For K-Link it also
shows what training does with the knowledge. The data sets lie in $KLINK_FAST_DATA.
"""

import argparse
import math
from dataclasses import asdict

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.nn.functional import normalize

from klink_fast import models, ops
from klink_fast.data import read
from klink_fast.estimators.networks import BACKBONES
from klink_fast.estimators.recipes import default_plan
from klink_fast.estimators.runs import make_estimator
from klink_fast.knowledge import build_knowledge
from klink_fast.knowledge.features import knowledge_graph, principal_components
from klink_fast.models import FCSTGNN, Alignment, HierCorrPool, TodyNet
from klink_fast.reproduce.splits import hold_out
from klink_fast.reproduce.statistics import paired_interval
from klink_fast.reproduce.tables import markdown
from klink_fast.training import fit

EDGES, WIDTH = 3, 8


class PerSensor(TodyNet):
    """Each sensor reads its strongest edges, scored by embeddings of any width."""

    def __init__(self, *sizes, width=1, start=None, **options):
        super().__init__(*sizes, **options)
        drawn = torch.empty(2, self.slots, self.num_sensors, width).uniform_(-1, 1) / width**0.25
        self.embeddings = None
        self.ends = nn.Parameter(drawn if start is None else torch.tensor([start, start]))

    def no_weight_decay(self):
        return {"ends"}

    def _adjacency(self):
        scores = self.ends[0] @ self.ends[1].mT
        loops = torch.eye(self.num_sensors, dtype=torch.bool, device=scores.device)
        count = min(EDGES, self.num_sensors - 1)
        picked = scores.detach().masked_fill(loops, -math.inf).topk(count).indices
        return scores * torch.zeros_like(scores).scatter(2, picked, 1)


class AfterGraph(FCSTGNN):
    """Z is the first graph block's output, in which a sensor has read the others."""

    def forward_with_features(self, x):
        blocks = self.relate(self._with_positions(self.features(x)))
        return self.output(self.head(torch.cat(blocks, 1).flatten(1))), blocks[0]


def graph_forms(data):
    words = data.description
    features = build_knowledge(words.task, words.sensors, ["any"], 4, progress=False).sensors
    start = normalize(principal_components(features, WIDTH), dim=-1).tolist()
    forms = {
        "default": (TodyNet, {}),
        "no graph": (TodyNet, {"graph": "none"}),
        "3 edges a sensor": (PerSensor, {}),
        "the same, embeddings 8 wide": (PerSensor, {"width": WIDTH}),
        "the same, started from GPT-2's": (PerSensor, {"start": start}),
    }
    return {name: (*form, "none") for name, form in forms.items()}


def knowledge_forms(data):
    heavier = {k: 10 * v for k, v in asdict(Alignment()).items() if k.endswith("_weight")}
    return {
        "no K-Link": (FCSTGNN, {}, "none"),
        "default": (FCSTGNN, {}, "default"),
        "frozen target": (FCSTGNN, {}, "frozen-target"),
        "last token": (FCSTGNN, {}, {"pooling": "last"}),
        "weights times 10": (FCSTGNN, {}, heavier),
        "Z after the graph": (AfterGraph, {}, "default"),
    }


def backbone_forms(data):
    return {each.__name__: (each, {}, "none") for each in (FCSTGNN, HierCorrPool)}


QUESTIONS = {"graph": graph_forms, "knowledge": knowledge_forms, "backbone": backbone_forms}


def trained(form, train, seed):
    """The fitted estimator, and the model with its K-Link heads."""
    backbone, options, alignment = form
    name = next(
        name for name, kind in BACKBONES.items() if issubclass(backbone, getattr(models, kind))
    )
    plan = default_plan(name, train.X.shape, not train.continuous)
    estimator = make_estimator(
        "klink",
        train,
        backbone=backbone,
        backbone_options=plan.backbone_options | options,
        recipe_options=asdict(plan.training),
        alignment=alignment,
        random_state=seed,
        progress=False,
    )
    job = estimator.job(train)
    result = fit(job.runs()[0], job.options)
    job.finish([result])
    return estimator, result.model


@torch.no_grad()
def fate_of_knowledge(model, x):
    """Spearman's ρ of GPT-2's edges with the readings' and the target's; and the sensor loss."""
    x = torch.from_numpy(x).to(model.sensors.features.device)
    pairs = tuple(torch.triu_indices(x.shape[1], x.shape[1], 1))
    graphs = {
        "prompts": knowledge_graph(model.sensors.features).mean(0),
        "readings": x.transpose(0, 1).flatten(1).corrcoef().abs(),
        "target": model.knowledge_graph().mean(0),
    }
    ranks = pd.DataFrame({k: graph[pairs].cpu() for k, graph in graphs.items()}).corr("spearman")
    z, target = model.backbone.forward_with_features(x)[1], model.sensors()
    loss = ops.info_nce(normalize(z, dim=-1), normalize(target, dim=-1), Alignment().temperature)
    return ranks.prompts.readings, ranks.prompts.target, float(loss.mean()) / math.log(x.shape[1])


def compare(forms, data, share, seeds):
    metric, digits = ("rmse", 2) if data.continuous else ("accuracy", 3)
    figures, fates = {name: [] for name in forms}, {name: [] for name in forms}
    for seed in range(seeds):
        train, held = hold_out(data, 1 / 3, seed)
        train = hold_out(train, share, seed)[1] if share < 1 else train
        for name, form in forms.items():
            estimator, model = trained(form, train, seed)
            figures[name].append(estimator.evaluate(held)[metric])
            if model.sensors is not None:
                x = estimator.prepare(held)
                fates[name].append(fate_of_knowledge(model.eval(), x[:: math.ceil(len(x) / 1000)]))
    first, lines = np.array(next(iter(figures.values()))), []
    for name, own in figures.items():
        mean, margin = paired_interval([own - first])
        difference = f"{mean:+.{digits}f} ± {margin:.{digits}f}" if lines else ""
        fate = [f"{x:.2f}" for x in np.mean(fates[name], 0)] if fates[name] else [""] * 3
        lines.append([name, f"{np.mean(own):.{digits}f}", difference, *fate])
    heads = ["ρ with the readings", "ρ with the target", "Sensor loss / chance"]
    return markdown(["Form", metric, "Less the first", *heads], lines)


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m benchmarks.forms", description=__doc__)
    parser.add_argument("question", choices=QUESTIONS)
    parser.add_argument("dataset")
    parser.add_argument("--share", type=float, default=1.0)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args(arguments)
    data = read(options.dataset, split="train")
    print(compare(QUESTIONS[options.question](data), data, options.share, options.seeds))


if __name__ == "__main__":
    main()
