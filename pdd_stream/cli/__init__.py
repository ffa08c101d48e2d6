"""The `pdd-stream` command: options in, one library call, text out.

Commands import the library inside their bodies, so that `--help` loads no NumPy, h5py or Numba.
"""

import sys
from collections.abc import Sequence

import click

from pdd_stream import __version__
from pdd_stream.cli import building, coresets, demo, evaluating, inspecting, nightly, scoring
from pdd_stream.cli.process import run


@click.group(
    commands=[
        coresets.coreset,
        *(building.fit, building.condense, building.update, building.export, scoring.score),
        evaluating.evaluate,
        *(inspecting.verify, inspecting.info, inspecting.report, demo.demo, nightly.nightly),
        *(nightly.backtest,),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Exit status: 0 done, 1 a check failed, 2 bad input or usage.",
)
@click.version_option(__version__, prog_name="pdd-stream")
def commands() -> None:
    """Condense a table of normal rows into prototypes, and find the novel rows in other tables."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    return run(commands, list(sys.argv[1:] if arguments is None else arguments))
