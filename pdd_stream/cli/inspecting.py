"""The commands that look at a model or a data file: verify, info and report."""

from collections.abc import Iterator
from typing import Any

import click

import pdd_stream as ps
from pdd_stream.cli import options as shared
from pdd_stream.cli.options import check_writable, open_inputs, run_options
from pdd_stream.cli.printing import aligned, model_lines, name_list, show
from pdd_stream.cli.process import CHECK_FAILED, DONE
from pdd_stream.cli.scoring import gap_option, min_rows_option, min_run_option

MOST_LISTED = 100


@click.command()
@shared.model_argument
@shared.inputs_argument()
@click.option(
    "--max-distances",
    type=float,
    metavar="N",
    help="The work limit, beyond which a sample is checked; inf checks everything.",
)
@click.option("--seed", type=int, metavar="N", help="Draws the sample.  [default: 0]")
@shared.together(shared.reading, shared.resources, shared.printing)
def verify(model_path: str, inputs: tuple[str, ...], **options: Any) -> int:
    """Check a model against the data that it was made from."""
    model = ps.load(model_path)
    table = open_inputs(inputs, options, model.recipe)
    limits = shared.given(options, ("max_distances", "seed"))
    found = ps.verify(model, table, **limits, **run_options(options))
    show(
        options | {"quiet": options["quiet"] and found.ok}, found.summary(), str(found).split("\n")
    )
    return DONE if found.ok else CHECK_FAILED


@click.command()
@click.argument("path", metavar="FILE")
@shared.together(shared.reading, shared.printing)
def info(path: str, **options: Any) -> None:
    """Describe a model, or a data file and how it would be read."""
    if _is_model(path):
        summary = ps.load(path).summary()
        show(options, {"type": "model", **summary}, model_lines(summary))
    else:
        from pdd_stream.tables import describe

        found = describe(path, **shared.table_options(options))
        show(options, {"type": "data", **found}, _data_lines(found))


@click.command()
@shared.model_argument
@shared.inputs_argument(required=False)
@shared.output_option("The HTML file to write.")
@shared.together(gap_option, min_rows_option, min_run_option)
@shared.together(shared.reading, shared.resources, shared.printing)
def report(model_path: str, inputs: tuple[str, ...], output: str, **options: Any) -> None:
    """Write a page about a model and how it scores some rows."""
    from pdd_stream.audit.report import write_report

    model = ps.load(model_path)
    table = open_inputs(inputs, options, model.recipe) if inputs else None
    check_writable(output, [model_path, *(table.paths if table else ())])
    joining = shared.given(options, ("gap", "min_rows", "min_run"))
    write_report(model, output, table, **joining, **run_options(options))
    show(options, {"output": output}, [f"Wrote {output}."])


def _is_model(path: str) -> bool:
    import h5py

    from pdd_stream.model.stored.formats import MODEL_FORMAT

    try:
        with h5py.File(path, "r") as file:
            found = file.attrs.get("format")
    except OSError:
        return False  # reading it as data will name the cause
    return isinstance(found, bytes) and found == MODEL_FORMAT.encode()


def _label(entry: dict[str, Any]) -> str:
    column, count = entry["column"], entry["count"]
    if isinstance(column, str):
        return column if column.isprintable() else repr(column)
    return f"columns {column} to {column + count - 1}" if count > 1 else f"column {column}"


def _data_lines(found: dict[str, Any]) -> Iterator[str]:
    from pdd_stream.runtime.budget import format_size

    names, others = found["feature_names"], found["other_columns"]
    facts = {
        "format": found["format"],
        "files": f"{found['files']:,}" if found["files"] > 1 else None,
        "data set": found["dataset"],
    }
    if found["rows"] is not None:
        facts |= {
            "rows": f"{found['rows']:,}",
            "features": f"{found['columns']:,} of type {found['dtype']}"
            + (f": {name_list(names)}" if names else ""),
            "index": found["index"],
            "group": found["group"],
            "other columns": name_list(others) or None,
            "read as": found["access"],
            "reader needs": format_size(found["least_memory"]) if found["least_memory"] else None,
        }
    yield from aligned(facts)
    if schema := found["schema"]:
        yield "schema:"
        yield from aligned(
            {
                f"  {_label(one)}": f"{one['kind']} ({one['type']}): {one['use']}"
                for one in schema[:MOST_LISTED]
            }
        )
        if len(schema) > MOST_LISTED:
            yield f"  and {len(schema) - MOST_LISTED:,} more, which --json lists"
    if found["contents"]:
        yield "contents:"
        yield from aligned(
            {
                f"  {entry['name']}": f"{entry['kind']}, shape {tuple(entry['shape'])}"
                for entry in found["contents"]
            }
        )
    yield from found["notes"]
