"""The options that several commands take, in groups, and the parsers of their values.

An option has the name of the library's keyword. None has a default, so the library's holds. The
manual's reference for the commands is made from their help, so the help must be complete.
"""

import csv
import re
from collections.abc import Sequence
from typing import Any

import click
from click import Argument, Option

from pdd_stream.runtime.parameters import DEFAULT_MEMORY, METRIC_ALIASES, SCALES


def split_commas(text: str) -> list[str]:
    """Split a list of values, among which one with a comma stands in double quotes."""
    return next(csv.reader([text], skipinitialspace=True)) or [""]


def _parse_names(context: click.Context, option: click.Parameter, texts: Sequence[str]) -> Any:
    return [name for text in texts for name in split_commas(text)]


def _parse_where(context: click.Context, option: click.Parameter, texts: Sequence[str]) -> Any:
    where: dict[str, dict[str, Any]] = {}
    for text in texts:
        # The first = decides, since names and values may hold < and >, as in income=>50K.
        found = re.fullmatch(r"(.*?)([<>]?=)(.*)" if "=" in text else r"(.*)([<>])(.+)", text)
        if not found or found[1].endswith("!") or found[3].startswith("="):
            raise click.BadParameter(
                f"write it as COLUMN=VALUE, or with <, <=, > or >=, such as y=0, not {text!r}."
            )
        column, operator, value = found.groups()
        tests = where.setdefault(column.strip(), {})
        if operator == "=":
            tests.setdefault(operator, []).extend(split_commas(value))
        elif tests.setdefault(operator, value.strip()) != value.strip():
            raise click.BadParameter(f"{column}{operator} has two limits; give one.")
    return where


def _parse_column(context: click.Context, option: click.Parameter, texts: Sequence[str]) -> Any:
    """Refuse a second column, where the last would otherwise win in silence."""
    if len(set(texts)) > 1:
        remedy = "; name a machine or site with --group" * (option.name == "index")
        raise click.BadParameter(f"it takes one column, not {' and '.join(texts)}{remedy}.")
    return texts[0] if texts else None


def _parse_fillers(context: click.Context, option: click.Parameter, texts: Sequence[str]) -> Any:
    fillers: dict[str | None, list[str]] = {}
    for text in texts:
        column, equals, values = text.partition("=")
        fillers.setdefault(column.strip() if equals else None, []).extend(
            split_commas(values if equals else text)
        )
    return fillers


def parse_size(text: str) -> float:
    """Return a count as an int, and a share as a float."""
    return (click.FLOAT if set(text) & set(".eE") else click.INT)(text)


def parse_path(text: str) -> str:
    """Return a path or a URL in the form that opens, and that prints without its password."""
    from pdd_stream.runtime.paths import as_path

    return as_path(text)


def output_option(description: str, required: bool = True) -> Option:
    return Option(
        ["-o", "--output"], type=parse_path, metavar="FILE", required=required, help=description
    )


def column_option(flag: str, description: str) -> Option:
    return Option([flag], metavar="COLUMN", multiple=True, callback=_parse_column, help=description)


def columns_option(flag: str, description: str) -> Option:
    return Option([flag], metavar="A,B", multiple=True, callback=_parse_names, help=description)


def distance_options(metrics: Sequence[str], default_scale: str) -> tuple[Option, ...]:
    return (
        Option(
            ["--metric"],
            type=click.Choice([*metrics, *METRIC_ALIASES]),
            help="How the distance between two rows is measured. For embeddings use angular, which "
            "is also called cosine.  [default: euclidean]",
        ),
        Option(
            ["--scale"],
            type=click.Choice([*SCALES, "none"]),
            callback=lambda context, option, scale: None if scale == "none" else scale,
            help="How the columns are put on one scale before distances are measured; none keeps "
            f"your units.  [default: {default_scale}]",
        ),
    )


MODEL = Argument(["model"], type=parse_path, metavar="MODEL")
INPUTS = Argument(["inputs"], type=parse_path, metavar="INPUT...", nargs=-1, required=True)
SEED = Option(
    ["--seed"],
    type=int,
    metavar="N",
    help="Sets the random choices. The same seed gives the same result.  [default: 0]",
)

# The keywords of `open_table`.
READING = (
    Option(["--dataset"], metavar="NAME", help="The table to read from a file that has several."),
    columns_option(
        "--columns",
        "The features, by name or number. Put a name that has a comma in double quotes.  "
        "[default: every numeric column]",
    ),
    columns_option("--exclude", "Columns to leave out, by name or number."),
    column_option("--index", "A column of times or ids. Results carry it, and it is no feature."),
    column_option("--group", "The column that names each row's machine or site; it is no feature."),
    columns_option("--categories", "Columns that hold numbers but are categories, such as codes."),
    Option(
        ["--where"],
        metavar="TEST",
        multiple=True,
        callback=_parse_where,
        help="Use only the rows that pass a test: y=0,1 keeps either value, and 'time<2026-02-01' "
        "a range, as do <=, > and >=. Repeat the option for tests that must all hold.",
    ),
    Option(
        ["--missing"],
        type=click.Choice(["error", "skip"]),
        help="Whether a row with a blank, NaN or infinity is refused or left out. By default, fit "
        "and its models, coreset and deduplicate take blanks, and the others refuse them.",
    ),
    Option(
        ["--na-values"],
        metavar="[COLUMN=]A,B",
        multiple=True,
        callback=_parse_fillers,
        help="Fillers that stand for a missing value: --na-values=-9999 in every column, or "
        "heat=0,-1 in one.",
    ),
    Option(
        ["--time-format"],
        metavar="FORMAT",
        help="How the index spells its times, if that is ambiguous or unusual, as in strptime: "
        "'%d/%m/%Y %H:%M'.",
    ),
    Option(
        ["--timezone"],
        metavar="ZONE",
        help="The zone of the times in the index that name none, such as Europe/Berlin.",
    ),
    Option(
        ["--decimal"],
        type=click.Choice([".", ","]),
        help="A text file's decimal mark, if the file leaves it in doubt.",
    ),
    Option(
        ["--header/--no-header"],
        help="Whether a text file has a line of column names, if the file leaves it in doubt.",
    ),
    Option(
        ["--delimiter"],
        metavar="CHAR",
        help="The character between a text file's cells, if the guess is wrong.",
    ),
    Option(
        ["--skip-rows"],
        type=int,
        metavar="N",
        help="How many lines stand above a text file's table, if the guess is wrong.",
    ),
    Option(["--encoding"], metavar="NAME", help="A text file's encoding.  [default: utf-8]"),
    Option(
        ["--channel-axis"],
        type=int,
        metavar="N",
        help="Read feature maps that have their channels along this axis. Each position in a map "
        "is then a row, and its image is its group.",
    ),
)
RESOURCES = (
    Option(
        ["--memory"],
        metavar="SIZE",
        help=f"The most memory to use, such as 512MB.  [default: {DEFAULT_MEMORY}]",
    ),
    Option(
        ["--threads"],
        type=int,
        metavar="N",
        help="How many threads to use. The result does not depend on it.  [default: all cores]",
    ),
)
SCRATCH = (
    Option(
        ["--workdir"],
        metavar="FOLDER",
        help="A local folder that keeps scratch data, so that a stopped run can go on where it "
        "was.  [default: a temporary folder]",
    ),
    Option(
        ["--scheduler"],
        metavar="ADDRESS",
        help="Do the work on the workers of the dask scheduler at this address.",
    ),
)
PRINTING = (
    Option(["--json", "as_json"], is_flag=True, help="Print the result as one JSON object."),
    Option(["-q", "--quiet"], is_flag=True, help="Print no progress and no summary."),
)
