"""One training loop for every model: many runs at once, checkpoints, several processes."""

from klink_fast.training import metrics
from klink_fast.training.cases import Cases
from klink_fast.training.devices import choose_device
from klink_fast.training.files import write_atomically
from klink_fast.training.fitting import fit, fit_many
from klink_fast.training.predictor import Predictor
from klink_fast.training.processes import from_main, is_main_process
from klink_fast.training.recipe import FCSTGNN_PAPER, KLINK_PAPER, TODYNET_PAPER, Recipe
from klink_fast.training.run import DivergedError, Options, Result, Run

__all__ = [
    "FCSTGNN_PAPER",
    "KLINK_PAPER",
    "TODYNET_PAPER",
    "Cases",
    "DivergedError",
    "Options",
    "Predictor",
    "Recipe",
    "Result",
    "Run",
    "choose_device",
    "fit",
    "fit_many",
    "from_main",
    "is_main_process",
    "metrics",
    "write_atomically",
]
