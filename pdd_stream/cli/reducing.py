"""The commands that make a table smaller: coreset, deduplicate and export."""

from collections.abc import Callable, Sequence
from typing import Any

import click
from click import Option

import pdd_stream as ps
from pdd_stream.cli.command import Arguments, Result, command
from pdd_stream.cli.options import (
    INPUTS,
    MODEL,
    PRINTING,
    READING,
    RESOURCES,
    SCRATCH,
    SEED,
    column_option,
    distance_options,
    output_option,
    parse_path,
    parse_size,
    split_commas,
)
from pdd_stream.cli.printing import count_of
from pdd_stream.runtime.parameters import METRICS


def _parse_sizes(context: click.Context, option: click.Parameter, texts: Sequence[str]) -> Any:
    """Return one size, or a dict with a size for each value of --by."""
    parts = [part.rpartition("=") for text in texts for part in split_commas(text)]
    if all(equals for _, equals, _ in parts):
        return {value: parse_size(size) for value, _, size in parts}
    if len(parts) > 1:
        raise click.BadParameter("give one number without commas, or VALUE=N for each of --by.")
    return parse_size(texts[0])


def _parse_positions(text: str) -> Any:
    """Return the positions that are written in `text`, or else in the file that it names."""
    if all(part.strip().lstrip("-").isdecimal() for part in text.split(",")):
        return [int(part) for part in text.split(",")]
    from pdd_stream.tables import as_table

    try:
        table = as_table(parse_path(text), columns=["position"])
    except ps.InputError:
        table = as_table(parse_path(text), announce=False)
        if table.width > 1:
            raise
    values = [
        value for rows in table.iter_chunks(table.block_rows()) for value in rows[:, 0].tolist()
    ]
    return [int(value) if float(value).is_integer() else value for value in values]


ROWS_OUTPUT = output_option(
    "The file for the rows that are kept, with all their columns, a position and a weight. Its "
    "name ends in .parquet, .csv or .h5. It may be an INPUT, which is then replaced whole."
)
WEIGHTS = column_option(
    "--weights",
    "The column that says how many rows each one stands for, such as the weight in an earlier "
    "output. The rows of a file without it weigh 1. It is no feature.",
)
CORESET_OPTIONS = (
    Option(
        ["--size"],
        metavar="[VALUE=]N",
        required=True,
        multiple=True,
        callback=_parse_sizes,
        help="How many rows to choose: a count, or a share of the rows below 1. With --by, each "
        "value may have its own, as in normal=1000,fault=0.5.",
    ),
    column_option(
        "--by",
        "A column such as a class label. Each of its values gets its share of the size, and at "
        "least one row. It is no feature.",
    ),
    WEIGHTS,
    Option(
        ["--keep"],
        type=_parse_positions,
        metavar="N,N|FILE",
        help="The positions, from 0, of rows that must be chosen. They count towards the size. A "
        "file has them as its only column, or in a column called position.",
    ),
    *distance_options(METRICS, "auto"),
    SEED,
)
DEDUPLICATE_OPTIONS = (
    Option(
        ["--distance"],
        type=float,
        help="Drop a row if an earlier row that is kept is at most this far away.  [default: 0]",
    ),
    Option(
        ["--similarity"],
        type=float,
        help="Instead, drop a row if its cosine with an earlier row that is kept is at least this.",
    ),
    column_option("--by", "Compare only rows that have the same value in this column."),
    WEIGHTS,
    *distance_options(METRICS, "none"),
)
SHARED_OPTIONS = (*READING, *RESOURCES, *SCRATCH, *PRINTING)


@command(INPUTS, ROWS_OUTPUT, *CORESET_OPTIONS, *SHARED_OPTIONS)
def coreset(arguments: Arguments) -> Result:
    """Choose a few weighted rows that stand for a whole table.

    Use it for a smaller training set. Each chosen row's weight is the number of rows that it stands
    for, so give the weights to whatever learns from it.

    Coresets merge. To keep a running summary, give the last one as an INPUT beside the new rows:

    \b
    pdd-stream coreset so_far.parquet today.parquet --size 2000 --weights weight -o so_far.parquet
    """
    return _reduce(ps.coreset, CORESET_OPTIONS, arguments)


@command(INPUTS, ROWS_OUTPUT, *DEDUPLICATE_OPTIONS, *SHARED_OPTIONS)
def deduplicate(arguments: Arguments) -> Result:
    """Drop the rows that repeat, or nearly repeat, an earlier row.

    The result is exact. Each row that is kept weighs as much as itself and the rows dropped for it.
    Text and blanks must be equal for two rows to be duplicates, so name a column of ids or times
    with --index or --exclude.
    """
    return _reduce(ps.deduplicate, DEDUPLICATE_OPTIONS, arguments)


@command(
    MODEL,
    INPUTS,
    output_option(
        "The file to write. A name in .parquet or .csv gets the prototypes' own rows with all "
        "their columns, and one in .h5 gets their features."
    ),
    *READING,
    *RESOURCES,
    *PRINTING,
)
def export(arguments: Arguments) -> Result:
    """Write a model's prototypes as a weighted table.

    Give as INPUT what MODEL was made from. Each prototype's weight is the number of INPUT rows
    whose score it decides.
    """
    model, table = arguments.model, arguments.open(arguments["inputs"])
    output = arguments.check_output()
    model.export(output, table, **arguments.resources())
    record = {"output": output, "prototypes": len(model)}
    return Result(record, [f"Wrote {len(model):,} weighted prototypes to {output}."])


def _reduce(verb: Callable[..., Any], options: Sequence[Option], arguments: Arguments) -> Result:
    """Run a verb that chooses rows and writes them, and say how many it kept."""
    # No input is open yet, so the output may be one of them.
    output, settings = arguments.check_output(), arguments.keywords(*options)
    columns = {name: settings[name] for name in ("by", "weights") if name in settings}
    table = arguments.open(arguments["inputs"], with_categories=True, **columns)
    positions, weights = arguments.run(verb, table, output=output, **settings)
    seconds, rows = arguments.seconds, weights.sum().item()
    record = {"output": output, "seconds": seconds, "size": len(positions), "rows": rows}
    kept = count_of(len(positions), round(rows)) + " rows"
    if "weights" in settings:
        kept = f"{len(positions):,} rows, which weigh {rows:,.12g} in all,"
    return Result(record, [f"Wrote {kept} to {output} in {seconds:.1f} s."])
