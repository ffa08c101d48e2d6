"""A finished model: its prototypes, scoring, calibration, explanations and file formats.

A row travels from `scoring`, which reads blocks of a table, to a `detector`. That makes a point of
it by `preprocessing` and `novelty`, and scores the point by one of the `rules`. The threshold comes
from `calibration`. Rejected rows get an `explanation`, and are joined into `incidents`.

Under `rolling` and in a temporal model, `history` adds a row's past to it first, and `temporal` has
the rule for that. A `monitor` carries the past from call to call.
"""

from pdd_stream.model.calibration import Calibration, rows_needed
from pdd_stream.model.explanation import Explanation, Reasons
from pdd_stream.model.incidents import Incident
from pdd_stream.model.model import Model, load
from pdd_stream.model.monitor import Monitor
from pdd_stream.model.scoring import ScoreChunk

__all__ = [
    "Calibration",
    "Explanation",
    "Incident",
    "Model",
    "Monitor",
    "Reasons",
    "ScoreChunk",
    "load",
    "rows_needed",
]
