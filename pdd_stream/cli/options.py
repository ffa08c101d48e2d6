"""The options that commands share, and what each group becomes for the library."""

from __future__ import annotations

import csv
import tempfile
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import click

from pdd_stream.runtime.disk.files import check_output
from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.options import DEFAULT_MEMORY

if TYPE_CHECKING:
    from pdd_stream.tables import Recipe, Table

Options = dict[str, Any]
Decorator = Callable[[Any], Any]

_TABLE = (
    *("dataset", "columns", "exclude", "index", "group", "categories", "where", "missing"),
    *("na_values", "decimal", "header", "delimiter", "skip_rows", "encoding", "channel_axis"),
)


def together(*decorators: Decorator) -> Decorator:
    """Join option decorators, which appear in the help in the order given."""

    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _listed(text: str) -> list[str]:
    return next(csv.reader([text], skipinitialspace=True)) or [""]


def _names(context: click.Context, option: click.Parameter, texts: Sequence[str]) -> Any:
    return [name for text in texts for name in _listed(text)] or None


def _conditions(context: click.Context, option: click.Parameter, texts: Sequence[str]) -> Any:
    conditions: dict[str, list[str]] = {}
    for text in texts:
        column, equals, values = text.partition("=")
        if not equals or column.endswith(("!", "<", ">")) or values.startswith("="):
            raise click.BadParameter(f"write it as COLUMN=VALUE, such as y=0, not {text!r}.")
        conditions.setdefault(column.strip(), []).extend(_listed(values))
    return conditions or None


def _one_column(context: click.Context, option: click.Parameter, texts: Sequence[str]) -> Any:
    if len(set(texts)) > 1:
        remedy = "; name a machine or site with --group" * (option.name == "index")
        raise click.BadParameter(f"it takes one column, not {' and '.join(texts)}{remedy}.")
    return texts[0] if texts else None


def _fillers(context: click.Context, option: click.Parameter, texts: Sequence[str]) -> Any:
    fillers: dict[str | None, list[str]] = {}
    for text in texts:
        column, equals, values = text.partition("=")
        fillers.setdefault(column.strip() if equals else None, []).extend(
            _listed(values if equals else text)
        )
    return fillers or None


reading = together(
    click.option("--dataset", metavar="NAME", help="What to read from a file with several tables."),
    click.option(
        "--columns",
        metavar="A,B",
        multiple=True,
        callback=_names,
        help="The features, by name or number.  [default: every numeric column]",
    ),
    click.option(
        "--exclude", metavar="A,B", multiple=True, callback=_names, help="Columns to leave out."
    ),
    click.option(
        "--index",
        metavar="COLUMN",
        multiple=True,
        callback=_one_column,
        help="A time or id column; never a feature.",
    ),
    click.option(
        "--group",
        metavar="COLUMN",
        multiple=True,
        callback=_one_column,
        help="The column that names each row's machine or site.",
    ),
    click.option(
        "--categories",
        metavar="A,B",
        multiple=True,
        callback=_names,
        help="Columns of numbers that are categories.",
    ),
    click.option(
        "--where",
        metavar="COLUMN=VALUE",
        multiple=True,
        callback=_conditions,
        help="Keep only these rows; y=0,1 keeps either value. Repeat it for more columns.",
    ),
    click.option(
        "--missing",
        type=click.Choice(["error", "skip"]),
        help="What to do about rows with NaN or infinity.  [default: fit takes gaps; else error]",
    ),
    click.option(
        "--na-values",
        metavar="[COLUMN=]A,B",
        multiple=True,
        callback=_fillers,
        help="Fillers such as -9999 that stand for a gap, in one column or in all.",
    ),
    click.option("--decimal", type=click.Choice([".", ","]), help="A CSV file's decimal mark."),
    click.option(
        "--header/--no-header", default=None, help="Whether a CSV file names its columns."
    ),
    click.option("--delimiter", metavar="CHAR", help="What separates a text file's cells."),
    click.option("--skip-rows", type=int, metavar="N", help="Lines above a text file's table."),
    click.option("--encoding", metavar="NAME", help="A text file's encoding.  [default: utf-8]"),
    click.option(
        "--channel-axis",
        type=int,
        metavar="N",
        help="Read feature maps, with their channels along this axis.",
    ),
)
resources = together(
    click.option(
        "--memory", metavar="SIZE", help=f"The most memory to use.  [default: {DEFAULT_MEMORY}]"
    ),
    click.option("--threads", type=int, metavar="N", help="[default: one for each core]"),
)
scratch = together(
    click.option(
        "--workdir", metavar="FOLDER", help="Keep scratch data here, to resume or reuse the work."
    ),
    click.option("--scheduler", metavar="ADDRESS", help="Run on this dask scheduler's workers."),
)
printing = together(
    click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object."),
    click.option("-q", "--quiet", is_flag=True, help="Print no progress and no summary."),
)
model_argument = click.argument("model_path", metavar="MODEL")


def inputs_argument(name: str = "INPUT", required: bool = True) -> Decorator:
    metavar = f"{name}..." if required else f"[{name}]..."
    return click.argument("inputs", metavar=metavar, nargs=-1, required=required)


def output_option(description: str, required: bool = True) -> Decorator:
    return click.option("-o", "--output", metavar="FILE", required=required, help=description)


def given(options: Options, names: Iterable[str]) -> Options:
    """Return those of `names` that the user set, so that the library's defaults decide the rest."""
    return {name: options[name] for name in names if options.get(name) is not None}


def table_options(options: Options) -> Options:
    return given(options, _TABLE)


def open_inputs(
    paths: Sequence[str], options: Options, recipe: Recipe | None = None, label: str | None = None
) -> Table:
    """Open files with the options that the user gave; a model's `recipe` supplies the rest."""
    from pdd_stream.tables import open_like, open_table

    if recipe is not None:
        return open_like(list(paths), recipe, label=label, **table_options(options))
    return open_table(list(paths), **table_options(options))


def run_options(options: Options) -> Options:
    return given(options, ("memory", "threads", "workdir")) | {"progress": not options["quiet"]}


def check_writable(path: str, inputs: Iterable[str]) -> None:
    """Refuse now what would otherwise fail only after the work is done."""
    target = check_output(path, inputs)
    try:
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise InputError(
            f"No file can be made in the folder {target.parent} ({error.strerror}); "
            "choose another output."
        ) from None
