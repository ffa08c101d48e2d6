"""The evaluate command, and how an evaluation is printed."""

import math
from dataclasses import asdict
from typing import Any

import click

import pdd_stream as ps
from pdd_stream.cli import options as shared
from pdd_stream.cli.printing import aligned, count_of, percent, show
from pdd_stream.cli.scoring import gap_option

label_option = click.option(
    "--label",
    default="fault",
    metavar="COLUMN",
    help="The column that is nonzero for a fault.  [default: fault]",
)


@click.command()
@shared.model_argument
@shared.inputs_argument()
@shared.together(label_option, gap_option, shared.reading, shared.resources, shared.printing)
def evaluate(model_path: str, inputs: tuple[str, ...], label: str, **options: Any) -> None:
    """Judge a model on files whose faults are labelled."""
    from pdd_stream.audit.labels import check_unlearned

    model = ps.load(model_path)
    check_unlearned(model, label)
    table = shared.open_inputs(inputs, options, model.recipe, label)
    result = ps.evaluate(model, table, label, gap=options["gap"], **shared.run_options(options))
    show(options, asdict(result), evaluation_lines(result))


def evaluation_lines(result: "ps.Evaluation") -> list[str]:
    def ranking(figure: float) -> str:
        error = f" ± {result.ranking_error:.1g}" if result.ranking_error else ""
        return "needs both normal rows and faults" if math.isnan(figure) else f"{figure:.4f}{error}"

    def share(rate: float, rows: int, kind: str) -> str:
        return f"{percent(rate)} of {rows:,} {kind} rows" if rows else f"no {kind} rows"

    facts = {
        "AUROC": ranking(result.auroc),
        "average precision": ranking(result.average_precision),
        "false alarms": share(result.false_alarm_rate, result.rows - result.fault_rows, "normal"),
        "detected": share(result.detection_rate, result.fault_rows, "fault"),
        "faults caught": count_of(result.faults_caught, result.faults),
        "false incidents": count_of(result.false_incidents, result.incidents),
        "skipped": f"{result.skipped:,} rows" if result.skipped else None,
    }
    return aligned(facts)
