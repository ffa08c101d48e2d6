"""Unattended jobs: score the new files, train the next model, verify it, and only then publish it.

Start reading at `run`, which takes one job through one night. The other modules serve it:

- `config` reads the jobs, `state` is what a run leaves for the next, and `outputs` is the job's
  folder and the record of a run.
- `inputs` tells which files are new, `reading` opens them, and `repeats` finds the rows that came
  before. `timeline` puts them on one clock, and `health` notices silent machines and blank sensors.
- `policy` says what a policy must do. There is one for each value of the key `model`: `gate` for
  "condense", and `refit` for "fit", which is helped by `triage`, `thresholds` and `feedback`.
- `backtest` replays a job over its history.
"""

from pdd_stream.nightly.backtest import run_backtest
from pdd_stream.nightly.config import read_config
from pdd_stream.nightly.run import run_jobs

__all__ = ["read_config", "run_backtest", "run_jobs"]
