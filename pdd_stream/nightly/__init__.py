"""Unattended jobs: score the new files, retrain, check the result, and only then publish it.

`config` reads the jobs. For each, `running` takes the steps: `inputs` finds, reads and scores the
new files, a `policy` (`refitting` or `gating`) makes a candidate, and `outputs` publishes it.
"""

from pdd_stream.nightly.backtesting import backtest
from pdd_stream.nightly.config import read_config
from pdd_stream.nightly.running import run_jobs

__all__ = ["backtest", "read_config", "run_jobs"]
