"""Whole models. Each takes (cases, sensors, time)."""

from klink_fast.models.alignment import ALIGNMENTS, Alignment
from klink_fast.models.backbone import Backbone
from klink_fast.models.fcstgnn import FCSTGNN
from klink_fast.models.hagcn import HAGCN
from klink_fast.models.hiercorrpool import HierCorrPool
from klink_fast.models.klink import KLink
from klink_fast.models.todynet import TodyNet

__all__ = [
    "ALIGNMENTS",
    "FCSTGNN",
    "HAGCN",
    "Alignment",
    "Backbone",
    "HierCorrPool",
    "KLink",
    "TodyNet",
]
