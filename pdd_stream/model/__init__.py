"""A finished model: its prototypes, scoring, calibration, explanations and file formats.

A row travels from `scoring`, which reads blocks of a table, to a `detector`. That makes a point of
it by `preprocessing` and `novelty`, and scores the point by one of the `rules`. The threshold comes
from `calibration`. Rejected rows get an `explanation`, and are joined into `incidents`.
"""

from pdd_stream.model.calibration import Calibration, rows_needed
from pdd_stream.model.explanation import Explanation, Reasons
from pdd_stream.model.incidents import Incident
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
