"""Unattended jobs: score the new files, train the next model, verify it, and only then publish it.

Start reading at `run`, which takes any job through one night. The other modules serve it:

- `config` reads the jobs, and `state` is what a run leaves for the next. `outputs` is the job's
  folder, and `record` is what a run tells people: its log, record, metrics and `notify` command.
- `inputs` tells which files are new, `reading` opens them, and `repeats` finds the rows that came
  before. `timeline` puts them on one clock, and `health` says what is wrong with them.
- `policy` says where the kinds of job differ. `gate` is the policy of `model = "condense"`,
  `summary` that of "coreset", and `refit` that of "fit". The last has `incidents` and `feedback`
  to decide which rows it learns, and `thresholds` to set its thresholds.
- `wear` follows each machine over the nights, and finds creep.
- `backtest` replays a job over its history.
"""

from pdd_stream.nightly.backtest import run_backtest
from pdd_stream.nightly.config import read_config
from pdd_stream.nightly.run import run_jobs

__all__ = ["read_config", "run_backtest", "run_jobs"]
