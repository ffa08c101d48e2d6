"""A finished model: its prototypes, scoring, calibration, explanations and file formats."""

from pdd_stream.model.alarms.incidents import Incident
from pdd_stream.model.calibration import Calibration, rows_needed
from pdd_stream.model.explanation import Explanation, Reasons
from pdd_stream.model.model import Model, load
from pdd_stream.model.scoring import ScoreChunk

__all__ = [
    "Calibration",
    "Explanation",
    "Incident",
    "Model",
    "Reasons",
    "ScoreChunk",
    "load",
    "rows_needed",
]
