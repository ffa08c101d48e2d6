"""The commands that make a model or a condensed data set: condense, update and export."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

import click

import pdd_stream as ps
from pdd_stream.cli import options as shared
from pdd_stream.cli.options import Options, check_writable, open_inputs, run_options
from pdd_stream.cli.printing import model_lines, show
from pdd_stream.runtime.connecting import connected

if TYPE_CHECKING:
    from pdd_stream.model import Model

CALIBRATION_KINDS = ("auto", "random", "blocks")
_SETTINGS = (
    *("k", "theta", "false_alarm_rate", "max_prototypes", "method", "rho", "eta", "sample_size"),
    *("prune", "metric", "scale", "seed"),
)


def _tolerance(context: click.Context, option: click.Parameter, text: str | None) -> Options:
    if text is None:
        return {}
    return {"tolerance": None if text.lower() == "none" else click.FLOAT(text, option, context)}


@click.command()
@shared.inputs_argument()
@shared.output_option("The model file to write.")
@click.option(
    "-k",
    "--k",
    type=int,
    metavar="N",
    help="The smallest group of rows that counts as normal.  [default: from the row count]",
)
@click.option("--theta", type=float, help="A fixed radius, instead of calibrating.")
@click.option(
    "--false-alarm-rate",
    type=float,
    help="The share of new normal rows that may be rejected.  [default: 0.01]",
)
@click.option("--max-prototypes", type=int, metavar="N", help="A ceiling on the model's size.")
@click.option(
    "--calibration",
    metavar="auto|random|blocks|FILE",
    help="How to hold rows out, or a file or quoted glob of other normal rows.  [default: auto]",
)
@click.option("--method", type=click.Choice(["fcpdd", "cpdd"]), help="[default: fcpdd]")
@click.option("--rho", type=float, help="Cover rows within rho times theta.  [default: 1]")
@click.option("--eta", type=float, help="Below 1, stop before all is covered.  [default: 1]")
@click.option("--sample-size", type=int, metavar="N", help="Candidates a round.  [default: 100]")
@click.option(
    "--tolerance",
    metavar="SHARE|none",
    callback=_tolerance,
    help="The share of rows that may be rejected inliers; 0 decides every row, and none is the "
    "paper's stopping rule.  [default: 0.0001]",
)
@click.option(
    "--prune/--no-prune", default=None, help="Drop redundant prototypes.  [default: prune]"
)
@click.option(
    "--metric",
    type=click.Choice(["euclidean", "manhattan", "chebyshev", "angular"]),
    help="[default: euclidean]",
)
@click.option(
    "--scale",
    type=click.Choice(["standard", "robust", "minmax"]),
    help="Put the columns on one scale.  [default: leave them as they are]",
)
@click.option("--seed", type=int, metavar="N", help="[default: 0]")
@shared.together(shared.reading, shared.resources, shared.scratch, shared.printing)
def condense(inputs: tuple[str, ...], output: str, **options: Any) -> None:
    """Make a model from files of normal rows."""
    started = time.perf_counter()
    table = open_inputs(inputs, options)
    settings = shared.given(options, (*_SETTINGS, "calibration")) | options["tolerance"]
    read = table.paths
    if settings.get("calibration", "auto") not in CALIBRATION_KINDS:
        settings["calibration"] = open_inputs([options["calibration"]], options)
        read = read + settings["calibration"].paths
    check_writable(output, read)
    with connected(options["scheduler"]) as client:
        model = ps.condense(table, client=client, **settings, **run_options(options))
    _save(model, output, started, options)


@click.command()
@shared.model_argument
@shared.inputs_argument("NEW")
@shared.output_option("The model file to write; it may be MODEL itself.")
@click.option(
    "--previous",
    metavar="FILE",
    multiple=True,
    help="What MODEL was made from, in order: repeat the option, or give a glob in quotes. "
    "Without it, the new model may reject inliers among the old rows.",
)
@shared.together(shared.reading, shared.resources, shared.scratch, shared.printing)
def update(
    model_path: str, inputs: tuple[str, ...], output: str, previous: tuple[str, ...], **options: Any
) -> None:
    """Add new normal rows to a model."""
    started = time.perf_counter()
    model, new = ps.load(model_path), open_inputs(inputs, options)
    old = open_inputs(previous, options) if previous else None
    check_writable(output, new.paths + (old.paths if old else []))
    with connected(options["scheduler"]) as client:
        model = ps.update(model, new, old, client=client, **run_options(options))
    _save(model, output, started, options)


@click.command()
@shared.model_argument
@shared.inputs_argument()
@shared.output_option("The HDF5 file to write.")
@shared.together(shared.reading, shared.resources, shared.printing)
def export(model_path: str, inputs: tuple[str, ...], output: str, **options: Any) -> None:
    """Write the prototypes as a weighted data set.

    Each prototype's weight is the number of INPUT rows whose score it gives.
    """
    model, table = ps.load(model_path), open_inputs(inputs, options)
    check_writable(output, [model_path, *table.paths])
    model.export(output, table, **run_options(options))
    result = {"output": output, "prototypes": len(model)}
    show(options, result, [f"Wrote {len(model):,} weighted prototypes to {output}."])


def _save(model: Model, output: str, started: float, options: Options) -> None:
    model.save(output)
    summary, seconds = model.summary(), time.perf_counter() - started
    lines = [f"Wrote {output} in {seconds:.1f} s.", *model_lines(summary)]
    show(options, {"output": output, "seconds": seconds, **summary}, lines)
