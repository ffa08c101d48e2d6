"""A finished model: its prototypes, scoring, calibration, explanations and file formats.

Users hold a `model`, behind which lies a `fitted` record of detectors and their calibration.

- From a row to a score: `scoring` reads the blocks of a table, and `history` makes their raw
  `features`. A `detector` turns those into points by `preprocessing`, `conditions` and `novelty`,
  and scores them by one of the `rules`, or by the `temporal` rule. `history_loops` is compiled.
- The threshold: `calibration` takes it from scores, and `calibrating` scores a table for that.
- From a score to a report: an `explanation` says why a row was rejected. Runs of such rows are
  `alarms`, and nearby alarms are `incidents`; `intervals` joins the rows for both.
- A `monitor` carries the histories and the incidents from call to call.
- Files: `serialization` turns a model into named arrays, and `storage` writes those and exports.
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
