"""Both papers' experiments: running them, and the tables and plots of their results."""

from klink_fast.reproduce.results import Results
from klink_fast.reproduce.running import Setup, run_trials
from klink_fast.reproduce.studies import STUDIES, Trial, plan_trials
from klink_fast.reproduce.summary import write_summary

__all__ = ["STUDIES", "Results", "Setup", "Trial", "plan_trials", "run_trials", "write_summary"]
