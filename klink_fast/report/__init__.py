"""Pictures of a trained model, as matplotlib figures and as one self-contained HTML page."""

from klink_fast.report.features import (
    plot_case_heatmap,
    plot_case_map,
    plot_sensor_heatmap,
    plot_sensor_map,
)
from klink_fast.report.graphs import plot_graphs
from klink_fast.report.outcomes import plot_confusion, plot_history, plot_predictions
from klink_fast.report.page import render_report
from klink_fast.report.probes import learned_graph, sensor_features
from klink_fast.report.runs import write_report

__all__ = [
    "learned_graph",
    "plot_case_heatmap",
    "plot_case_map",
    "plot_confusion",
    "plot_graphs",
    "plot_history",
    "plot_predictions",
    "plot_sensor_heatmap",
    "plot_sensor_map",
    "render_report",
    "sensor_features",
    "write_report",
]
