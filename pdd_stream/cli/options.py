"""The options that several commands take, in groups, and the parsers of their values.

An option has the name of the library's keyword. None has a default, so the library's holds.
"""

import csv
from collections.abc import Sequence
from typing import Any

import click
from click import Argument, Option

from pdd_stream.runtime.defaults import DEFAULT_MEMORY


def _split_commas(text: str) -> list[str]:
    return next(csv.reader([text], skipinitialspace=True)) or [""]


def _parse_names(context: click.Context, option: click.Parameter, texts: Sequence[str]) -> Any:
    return [name for text in texts for name in _split_commas(text)]


def _parse_conditions(context: click.Context, option: click.Parameter, texts: Sequence[str]) -> Any:
    conditions: dict[str, list[str]] = {}
    for text in texts:
        column, equals, values = text.partition("=")
        if not equals or column.endswith(("!", "<", ">")) or values.startswith("="):
            raise click.BadParameter(f"write it as COLUMN=VALUE, such as y=0, not {text!r}.")
        conditions.setdefault(column.strip(), []).extend(_split_commas(values))
    return conditions


def _parse_column(context: click.Context, option: click.Parameter, texts: Sequence[str]) -> Any:
    if len(set(texts)) > 1:
        remedy = "; name a machine or site with --group" * (option.name == "index")
        raise click.BadParameter(f"it takes one column, not {' and '.join(texts)}{remedy}.")
    return texts[0] if texts else None


def _parse_fillers(context: click.Context, option: click.Parameter, texts: Sequence[str]) -> Any:
    fillers: dict[str | None, list[str]] = {}
    for text in texts:
        column, equals, values = text.partition("=")
        fillers.setdefault(column.strip() if equals else None, []).extend(
            _split_commas(values if equals else text)
        )
    return fillers


def parse_size(text: str) -> float:
    """Return a count as an int, and a share as a float."""
    return (click.FLOAT if set(text) & set(".eE") else click.INT)(text)


def output_option(description: str, required: bool = True) -> Option:
    return Option(["-o", "--output"], metavar="FILE", required=required, help=description)


MODEL = Argument(["model"], metavar="MODEL")
INPUTS = Argument(["inputs"], metavar="INPUT...", nargs=-1, required=True)

# The keywords of `open_table`.
READING = (
    Option(["--dataset"], metavar="NAME", help="What to read from a file with several tables."),
    Option(
        ["--columns"],
        metavar="A,B",
        multiple=True,
        callback=_parse_names,
        help="The features, by name or number.  [default: every numeric column]",
    ),
    Option(
        ["--exclude"],
        metavar="A,B",
        multiple=True,
        callback=_parse_names,
        help="Columns to leave out.",
    ),
    Option(
        ["--index"],
        metavar="COLUMN",
        multiple=True,
        callback=_parse_column,
        help="A time or id column; never a feature.",
    ),
    Option(
        ["--group"],
        metavar="COLUMN",
        multiple=True,
        callback=_parse_column,
        help="The column that names each row's machine or site.",
    ),
    Option(
        ["--categories"],
        metavar="A,B",
        multiple=True,
        callback=_parse_names,
        help="Columns of numbers that are categories.",
    ),
    Option(
        ["--where"],
        metavar="COLUMN=VALUE",
        multiple=True,
        callback=_parse_conditions,
        help="Keep only these rows; y=0,1 keeps either value. Repeat it for more columns.",
    ),
    Option(
        ["--missing"],
        type=click.Choice(["error", "skip"]),
        help="What to do about rows with NaN or infinity.  [default: fit takes gaps; else error]",
    ),
    Option(
        ["--na-values"],
        metavar="[COLUMN=]A,B",
        multiple=True,
        callback=_parse_fillers,
        help="Fillers such as -9999 that stand for a gap, in one column or in all.",
    ),
    Option(
        ["--time-format"],
        metavar="FORMAT",
        help="How times are written, as in strptime, if that is ambiguous: '%d/%m/%Y %H:%M'.",
    ),
    Option(["--timezone"], metavar="ZONE", help="The zone of times that name none: Europe/Berlin."),
    Option(["--decimal"], type=click.Choice([".", ","]), help="A CSV file's decimal mark."),
    Option(["--header/--no-header"], help="Whether a CSV file names its columns."),
    Option(["--delimiter"], metavar="CHAR", help="What separates a text file's cells."),
    Option(["--skip-rows"], type=int, metavar="N", help="Lines above a text file's table."),
    Option(["--encoding"], metavar="NAME", help="A text file's encoding.  [default: utf-8]"),
    Option(
        ["--channel-axis"],
        type=int,
        metavar="N",
        help="Read feature maps, with their channels along this axis.",
    ),
)
RESOURCES = (
    Option(
        ["--memory"], metavar="SIZE", help=f"The most memory to use.  [default: {DEFAULT_MEMORY}]"
    ),
    Option(["--threads"], type=int, metavar="N", help="[default: one for each core]"),
)
SCRATCH = (
    Option(
        ["--workdir"], metavar="FOLDER", help="Keep scratch data here, to resume or reuse the work."
    ),
    Option(["--scheduler"], metavar="ADDRESS", help="Run on this dask scheduler's workers."),
)
PRINTING = (
    Option(["--json", "as_json"], is_flag=True, help="Print the result as one JSON object."),
    Option(["-q", "--quiet"], is_flag=True, help="Print no progress and no summary."),
)
