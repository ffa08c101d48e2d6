"""Unattended jobs: score the new files, train the next model, verify it, and only then publish it.

Start reading at `run`, which takes one job through one night. The other modules serve it:

- `config` reads the jobs and `orders` the operator's flags. `state` is what a run leaves for the
  next, and `outputs` is the job's folder and the record of a run.
- `inputs` tells which files are new, `reading` opens them, and `repeats` finds the rows that came
  before. `timeline` puts them on one clock, and `health` says what is wrong with them.
- `policy` says what a policy must do. `gate` is that of `model = "condense"`, and `refit` that of
  "fit", which is helped by `thresholds`, `feedback` and `triage`. The last finds the incidents,
  with the monitor that is carried from night to night.
- `creep` finds slow wear, `history` keeps each machine's figures, and `notify` tells someone.
- `summary` is the shorter night of `model = "coreset"`, which scores nothing.
- `backtest` replays a job over its history.
"""

from pdd_stream.nightly.backtest import run_backtest
from pdd_stream.nightly.config import read_config
from pdd_stream.nightly.run import run_jobs

__all__ = ["read_config", "run_backtest", "run_jobs"]
