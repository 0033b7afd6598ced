"""The page's parts: which pictures a model and its data allow, and what each one shows."""

import base64
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from klink_fast.estimators.targets import Quantity
from klink_fast.knowledge import knowledge_graph
from klink_fast.report import features, graphs, outcomes, probes
from klink_fast.report.drawing import MOST_CELLS, to_svg
from klink_fast.report.subject import Subject, counted, flattened, uses_klink

MOST_SLOTS, MOST_ROWS = 32, 8
# These bound the cases that are run for the sensors' features, and for a graph of attention.
SENSOR_POINTS, GRAPH_EDGES = 8000, 1 << 26


@dataclass
class Table:
    header: list[str]
    rows: list[list[Any]]


@dataclass
class Picture:
    """A figure as a data URL. Those with a `tab` are shown one at a time."""

    source: str
    width: int
    caption: str
    table: Table | None = None
    tab: str = ""


@dataclass
class Section:
    title: str
    text: str = ""
    pictures: list[Picture] = field(default_factory=list)


def picture(figure: Figure, caption: str, table: Table | None = None, tab: str = "") -> Picture:
    source = "data:image/svg+xml;base64," + base64.b64encode(to_svg(figure).encode()).decode()
    return Picture(source, round(96 * figure.get_figwidth()), caption, table, tab)


def training(subject: Subject) -> Section:
    model = subject.model
    caption = "Training figures are running means over an epoch, with dropout on."
    if model.history_["added_loss"].any():
        caption += " The added loss is K-Link's alignment and the backbone's penalty, as weighted."
    if "watch_loss" in model.history_:
        caption += " Watched cases were only scored: they chose nothing."
    figure = outcomes.plot_history(model.history_, model.settings_["kept_epochs"])
    return Section("Training", pictures=[picture(figure, caption)])


def predictions(subject: Subject) -> Section | None:
    data = subject.data
    if data is None or (y := subject.truth(data)) is None:
        return None
    predicted, cases = subject.model.predict(data), counted(len(data), "case")
    if subject.continuous:
        caption = f"RMSE {Quantity.metrics(y, predicted)['rmse']:.5g} on these {cases}."
        figure = outcomes.plot_predictions(y, predicted)
        return Section("Predictions", pictures=[picture(figure, caption)])
    predicted = predicted.astype(str) if y.dtype.kind == "U" else predicted
    counts = outcomes.confusion_counts(y, predicted)
    labels, right = counts.index, int(np.trace(counts))
    mistakes = graphs.strongest_edges(counts, MOST_ROWS)
    rows = [[labels[true], labels[taken], f"{int(count):,}"] for true, taken, count in mistakes]
    table = Table(["True class", "Most often taken for", "Cases"], rows) if rows else None
    caption = f"{right:,} of these {cases} are right, an accuracy of {right / len(data):.4f}."
    figure = outcomes.plot_confusion(y, predicted)
    return Section("Predictions", pictures=[picture(figure, caption, table)])


def graph(subject: Subject) -> Section | None:
    names, knowledge = subject.names, getattr(subject.model, "knowledge_", None)
    if len(names) == 1:
        return Section("Graphs", "A single sensor has no edges to show.")
    learned, title, text = _model_graph(subject)
    if learned is None and knowledge is None:
        return Section("Graphs", text)
    text += " A row holds the edges into its sensor, and the diagonal is left out."
    if knowledge is not None:
        source = "the language model's features of the sensors' prompts"
        source = "this run's random vectors" if _is_control(subject.model) else source
        text += (
            f" The knowledge-link graph holds the cosines between {source}, before the trained map "
            "and without the label's part."
        )
    slots = max(len(each) for each in (learned, knowledge) if each is not None)
    shown = np.unique(np.linspace(0, slots - 1, min(slots, MOST_SLOTS)).round().astype(int))
    if len(shown) < slots:
        text += f" {len(shown)} of the {slots} slots are shown."
    section = Section("Graphs", text)
    for slot in shown:
        # A model may have one graph for all slots.
        edges = {} if learned is None else {title: learned[slot % len(learned)]}
        if knowledge is not None:
            of_slot = torch.from_numpy(knowledge[slot % len(knowledge)])
            edges["Knowledge-link graph"] = knowledge_graph(of_slot[None])[0].numpy()
        strongest = graphs.strongest_edges(next(iter(edges.values())), MOST_ROWS)
        rows = [
            [names[j], names[i], *(f"{each[i, j]:.3g}" for each in edges.values())]
            for i, j, _ in strongest
        ]
        table = Table(["Strongest edges: from", "to", *edges], rows) if rows else None
        caption = f"Slot {slot + 1} of {slots}.{_agreement(*edges.values())}"
        if len(names) > graphs.MOST_NAMED:
            caption += (
                " Above, the sensors at the ends of the first graph's strongest edges. Below, all "
                "sensors; a pixel has the strongest edge that it covers."
            )
        figure = graphs.plot_graphs(edges, names)
        section.pictures.append(picture(figure, caption, table, f"{slot + 1}" * (slots > 1)))
    return section


def _model_graph(subject: Subject) -> tuple[np.ndarray | None, str, str]:
    """The model's own edges if they can be had, their title, and where they come from."""
    model, settings = subject.model, subject.model.settings_
    options, backbone = settings["backbone_options"], model.backbones_[0]
    if not hasattr(backbone, "graph") or options.get("graph") == "none":
        return None, "", "This model has no graph of its own to show."
    if probes.graph_needs_cases(model):
        if subject.data is None:
            return None, "", "The model's own graph comes from the readings, so it needs the data."
        edges = getattr(backbone, "slots", 1) * len(subject.names) ** 2
        cases = subject.cases(int(np.clip(GRAPH_EDGES // edges, 2, 256)))
        text = f"The model's edges vary by case; this is their mean over {len(cases):,}."
        return probes.learned_graph(model, cases), "Learned graph", text
    edges = probes.learned_graph(model)
    if settings["adjacency_checksum"] is not None:
        return edges, "Given graph", "The model was given these edges, and did not learn them."
    if backbone.edge_embeddings() is None:
        return edges, "Fixed graph", "These edges were drawn at random, and training left them so."
    return edges, "Learned graph", "The first layer's edges are the same for every case."


def _agreement(first: np.ndarray, second: np.ndarray | None = None) -> str:
    if second is None or len(first) < 3:
        return ""
    apart = ~np.eye(len(first), dtype=bool)
    pair = np.stack([first[apart], second[apart]])
    if not np.ptp(pair, axis=1).all():
        return ""
    return f" The correlation between the two graphs' edges is {np.corrcoef(pair)[0, 1]:z.2f}."


def cases(subject: Subject) -> Section | None:
    backbone = subject.model.backbones_[0]
    embeds = hasattr(backbone, "embed") or hasattr(backbone, "forward_with_features")
    if subject.data is None or not embeds:
        return None
    data = subject.cases(features.MOST_CASES)
    values, y = subject.model.transform(data), subject.truth(data)
    tsne = features.plot_case_map(values, y, continuous=subject.continuous)
    heat = features.plot_case_heatmap(values, y, continuous=subject.continuous)
    rows, columns = (min(size, MOST_CELLS) for size in values.shape)
    return Section(
        "Cases",
        "What the model makes of a case: its features before the last layer.",
        [
            picture(
                tsne,
                f"A point is one of {counted(len(data), 'case')}. t-SNE keeps neighbours together; "
                "the sizes of clusters and the gaps between them mean little.",
            ),
            picture(
                heat,
                f"{counted(rows, 'case')} by {columns:,} of {counted(values.shape[1], 'feature')}, "
                "each standardised over the cases.",
            ),
        ],
    )


def sensors(subject: Subject) -> Section | None:
    model, other, names = subject.model, subject.against, subject.names
    usable = hasattr(model.backbones_[0], "forward_with_features")
    if subject.data is None or len(names) == 1 or not usable:
        return None
    data = subject.cases(int(np.clip(SENSOR_POINTS // len(names), 4, 200)))
    models = {"This run": model} | ({} if other is None else {"The other run": other})
    values = {
        f"{title}, {_training_of(each)}": probes.sensor_features(each, data)
        for title, each in models.items()
    }
    text = "What the model makes of a sensor: the features that K-Link aligns, averaged over slots."
    if other is not None:
        text += f" Both models see the same cases. {_differences(model, other)}"
    elif uses_klink(model):
        text += (
            " To see them without K-Link too, train a second run with --ablation none, and give it "
            "to this command as --against."
        )
    point = "a sensor's mean over" if len(names) > features.MOST_CLOUDS else "one sensor in one of"
    count = min(len(data), features.MOST_SENSOR_POINTS // len(names))
    count = len(data) if len(names) > features.MOST_CLOUDS else count
    caption = f"A point is {point} {counted(count, 'case')}."
    if other is not None:
        caption += " Each map is fitted alone, so compare their groupings and not their positions."
    rows = f"{MOST_CELLS} of the sensors" if len(names) > MOST_CELLS else "Each sensor"
    return Section(
        "Sensors",
        text,
        [
            picture(features.plot_sensor_map(values, names), caption),
            picture(
                features.plot_sensor_heatmap(values, names),
                f"{rows}: the mean over {counted(len(data), 'case')}, with each feature "
                "standardised over the sensors.",
            ),
        ],
    )


def _training_of(model: Any) -> str:
    if not uses_klink(model):
        return "without K-Link"
    return "with K-Link" + " on random vectors" * _is_control(model)


def _is_control(model: Any) -> bool:
    return bool(model.settings_["alignment"]["prompts"] == "random")


def _differences(model: Any, other: Any) -> str:
    """Which settings besides K-Link's could explain what differs between two models."""
    ours, theirs = dict(flattened(model.settings_)), dict(flattened(other.settings_))
    own = ("alignment.", "task", "text_encoder", "sensor_texts", "label_texts")
    compares_klink = uses_klink(model) != uses_klink(other)
    ignored = ("kept_epochs", *own) if compares_klink else ("kept_epochs",)
    names = sorted(ours.keys() | theirs.keys())
    differ = [n for n in names if ours.get(n) != theirs.get(n) and not n.startswith(ignored)]
    listed = ", ".join(differ[:6]) + " and more" * (len(differ) > 6)
    if not compares_klink:
        both = "Both runs use" if uses_klink(model) else "Neither run uses"
        return f"{both} K-Link, so this does not show its effect. " + (
            f"They differ in {listed}." if differ else "Their settings are the same."
        )
    if differ:
        return f"Besides K-Link, the runs differ in {listed}, which may explain what you see."
    return "Their settings differ only in K-Link, but one pair of runs can also differ by chance."


SECTIONS = (training, predictions, graph, cases, sensors)
