"""The commands that make a model or a condensed data set: fit, condense, update and export."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click

import pdd_stream as ps
from pdd_stream.cli import options as shared
from pdd_stream.cli.options import Options, check_writable, open_inputs, run_options
from pdd_stream.cli.printing import model_lines, show
from pdd_stream.runtime.options import (
    DEFAULT_RATE,
    DEFAULT_SAMPLE_SIZE,
    DEFAULT_TOLERANCE,
    FIT_METRICS,
    HOLD_OUTS,
    METHODS,
    METRIC_ALIASES,
    METRICS,
    SCALES,
)
from pdd_stream.runtime.remote.connecting import connected

if TYPE_CHECKING:
    from pdd_stream.model import Model
    from pdd_stream.tables import Table

_SHARED = ("false_alarm_rate", "max_prototypes", "metric", "scale", "seed", "calibration")
_OF_FIT = ("contamination", "rolling", "per_group")
_OF_CONDENSE = ("k", "theta", "method", "rho", "eta", "sample_size", "prune")


def _tolerance(context: click.Context, option: click.Parameter, text: str | None) -> Options:
    if text is None:
        return {}
    return {"tolerance": None if text.lower() == "none" else click.FLOAT(text, option, context)}


def size_of(context: click.Context, option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    return (click.FLOAT if set(text) & set(".eE") else click.INT)(text, option, context)


def _shaping(metrics: Sequence[str], scale: str) -> shared.Decorator:
    return shared.together(
        shared.inputs_argument(),
        shared.output_option("The model file to write."),
        click.option(
            "--false-alarm-rate",
            type=float,
            help=f"The share of new normal rows that may be rejected.  [default: {DEFAULT_RATE}]",
        ),
        click.option(
            "--max-prototypes",
            metavar="N",
            callback=size_of,
            help="A ceiling on the model's size: a count, or a share of the rows below 1.",
        ),
        click.option(
            "--calibration",
            metavar="|".join([*HOLD_OUTS, "FILE"]),
            help="How to hold rows out, or a file or quoted glob of other normal rows.  "
            "[default: auto]",
        ),
        measuring(metrics, scale),
    )


def measuring(metrics: Sequence[str], scale: str) -> shared.Decorator:
    return shared.together(
        click.option(
            "--metric",
            type=click.Choice([*metrics, *METRIC_ALIASES]),
            help="[default: euclidean]",
        ),
        click.option(
            "--scale",
            type=click.Choice([*SCALES, "none"]),
            help=f"Put the columns on one scale.  [default: {scale}]",
        ),
        click.option("--seed", type=int, metavar="N", help="[default: 0]"),
    )


@click.command()
@_shaping(FIT_METRICS, "auto")
@click.option(
    "--contamination",
    type=float,
    metavar="SHARE",
    help="The share of the training rows that may be anomalies.  [default: 0]",
)
@click.option(
    "--rolling", type=int, metavar="N", help="Add each column's mean and deviation over N rows."
)
@click.option("--per-group", is_flag=True, help="A detector and a threshold for each --group.")
@shared.together(shared.reading, shared.resources, shared.scratch, shared.printing)
def fit(inputs: tuple[str, ...], output: str, **options: Any) -> None:
    """Make the model that detects best from files of normal rows."""
    from pdd_stream.tables import open_mixed

    started = time.perf_counter()
    table = open_mixed(list(inputs), **shared.table_options(options))
    _save(
        _made(ps.fit, table, shared.given(options, _OF_FIT), output, options),
        output,
        started,
        options,
    )


@click.command()
@_shaping(METRICS, "none")
@click.option(
    "-k",
    "--k",
    type=int,
    metavar="N",
    help="The smallest group of rows that counts as normal.  [default: from the row count]",
)
@click.option("--theta", type=float, help="A fixed radius, instead of calibrating.")
@click.option("--method", type=click.Choice(METHODS), help="[default: fcpdd]")
@click.option("--rho", type=float, help="Cover rows within rho times theta.  [default: 1]")
@click.option("--eta", type=float, help="Below 1, stop before all is covered.  [default: 1]")
@click.option(
    "--sample-size",
    type=int,
    metavar="N",
    help=f"Candidates a round.  [default: {DEFAULT_SAMPLE_SIZE}]",
)
@click.option(
    "--tolerance",
    metavar="SHARE|none",
    callback=_tolerance,
    help="The share of rows that may be rejected inliers; 0 decides every row, and none is the "
    f"paper's stopping rule.  [default: {DEFAULT_TOLERANCE}]",
)
@click.option(
    "--prune/--no-prune", default=None, help="Drop redundant prototypes.  [default: prune]"
)
@shared.together(shared.reading, shared.resources, shared.scratch, shared.printing)
def condense(inputs: tuple[str, ...], output: str, **options: Any) -> None:
    """Make a cover with guarantees from files of normal rows."""
    started = time.perf_counter()
    settings = shared.given(options, _OF_CONDENSE) | options["tolerance"]
    model = _made(ps.condense, open_inputs(inputs, options), settings, output, options)
    _save(model, output, started, options)


def _made(
    verb: Callable[..., Model], table: Table, settings: Options, output: str, options: Options
) -> Model:
    settings, read = settings | shared.given(options, _SHARED), table.paths
    if settings.get("scale") == "none":
        settings["scale"] = None
    if settings.get("calibration", "auto") not in HOLD_OUTS:
        settings["calibration"] = open_inputs([options["calibration"]], options, table.recipe)
        read = read + settings["calibration"].paths
    check_writable(output, read)
    with connected(options["scheduler"]) as client:
        return verb(table, client=client, **settings, **run_options(options))


@click.command()
@shared.model_argument
@shared.inputs_argument("NEW")
@shared.output_option("The model file to write; it may be MODEL itself.")
@click.option(
    "--previous",
    metavar="FILE",
    multiple=True,
    help="What MODEL was made from, in order: repeat the option, or give a glob in quotes. "
    "A model from fit needs it; any other may then reject inliers among the old rows.",
)
@shared.together(shared.reading, shared.resources, shared.scratch, shared.printing)
def update(
    model_path: str, inputs: tuple[str, ...], output: str, previous: tuple[str, ...], **options: Any
) -> None:
    """Add new normal rows to a model."""
    started = time.perf_counter()
    model = ps.load(model_path)
    new = open_inputs(inputs, options, model.recipe)
    old = open_inputs(previous, options, model.recipe) if previous else None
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
    model = ps.load(model_path)
    table = open_inputs(inputs, options, model.recipe)
    check_writable(output, [model_path, *table.paths])
    model.export(output, table, **run_options(options))
    result = {"output": output, "prototypes": len(model)}
    show(options, result, [f"Wrote {len(model):,} weighted prototypes to {output}."])


def _save(model: Model, output: str, started: float, options: Options) -> None:
    model.save(output)
    summary, seconds = model.summary(), time.perf_counter() - started
    lines = [f"Wrote {output} in {seconds:.1f} s.", *model_lines(summary)]
    show(options, {"output": output, "seconds": seconds, **summary}, lines)
