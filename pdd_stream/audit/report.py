"""The report: one HTML page about a model, with no scripts and nothing to fetch."""

from importlib.resources import files
from typing import Any

import numpy as np

from pdd_stream import __version__
from pdd_stream.audit.survey import Histogram, Survey, View, accepted_by_first, curve_steps, survey
from pdd_stream.model import Model
from pdd_stream.model.reading import table_for
from pdd_stream.runtime.budget import DEFAULT_MEMORY, parse_memory
from pdd_stream.runtime.errors import optional_module
from pdd_stream.runtime.files import PathLike, atomic_path, check_output
from pdd_stream.runtime.progress import Progress, ProgressOption
from pdd_stream.runtime.threads import Threads
from pdd_stream.tables import Table


def write_report(
    model: Model,
    path: PathLike,
    data: Any = None,
    *,
    memory: str | float = DEFAULT_MEMORY,
    threads: int | None = None,
    progress: ProgressOption = None,
) -> None:
    """Write a page that describes the model and, if given, how it scores `data` in one pass."""
    jinja2 = optional_module("jinja2", "report", "The report")
    optional_module("matplotlib", "report", "The report")
    budget, pool = parse_memory(memory), Threads(threads)
    table = None if data is None else table_for(model, data)
    inputs = [] if table is None else table.paths
    check_output(path, inputs)
    view = View(model)
    seen = None if table is None else survey(model, table, view, budget, pool, Progress(progress))

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(count="{:,}".format, number=_number, percent=_percent)
    template = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    page = environment.from_string(template).render(
        model=model.summary(),
        version=__version__,
        seen=seen,
        projected=view.projected,
        inputs=[str(one) for one in inputs],
        index_name=None if table is None else table.index_name,
        worst=[] if table is None or seen is None else _worst_rows(model, table, seen),
        **_figures(model, view, seen, pool),
    )
    with atomic_path(path, inputs) as partial:
        partial.write_text(page, encoding="utf-8", errors="backslashreplace")


def _figures(model: Model, view: View, seen: Survey | None, threads: Threads) -> dict[str, Any]:
    from pdd_stream.audit import plots

    found: dict[str, Any] = dict.fromkeys(("histogram", "coverage", "covered"))
    histogram = seen.histogram if seen else Histogram(model)
    if not seen and model.calibration:
        histogram.add(model.calibration.scores)
    if histogram.counts.any():
        found["histogram"] = plots.inline_image(
            lambda axes: plots.draw_histogram(axes, model, histogram), (9, 3.2)
        )
    if curve := _coverage_curve(model, seen, threads):
        found["covered"] = curve[1][-1]
        found["coverage"] = plots.inline_image(
            lambda axes: plots.draw_coverage(axes, *curve), (9, 3)
        )
    found["view"] = plots.inline_image(
        lambda axes: found.update(off_plot=plots.draw_view(axes, model, view, seen, threads)),
        (9, 5.5),
    )
    return found


def _coverage_curve(
    model: Model, seen: Survey | None, threads: Threads
) -> tuple[np.ndarray, np.ndarray, str] | None:
    """Measure the curve on the data if there is any, else take the one that the fit recorded."""
    if not len(model) or model.rule != "ball":
        return None
    steps = curve_steps(len(model))
    if seen and len(seen.sample):
        return steps, accepted_by_first(model, seen.sample, threads), "rows accepted"
    if model.gains is None or len(model.gains) != len(model):
        return None
    covered = np.cumsum(model.gains)[steps - 1] / model.n_training
    return steps, np.minimum(covered, 1), "training rows covered"


def _worst_rows(model: Model, table: Table, seen: Survey) -> list[dict[str, Any]]:
    worst, reasons = seen.worst, seen.worst.top()
    p_values = model.calibration.p_value(worst.score) if model.calibration else None
    return [
        {
            "where": table.describe_row(int(position)),
            "id": None if seen.worst_ids is None else str(seen.worst_ids[row]),
            "score": worst.score[row],
            "p_value": None if p_values is None else p_values[row],
            "rejected": worst.label[row] < 0,
            "prototype": None if worst.prototype[row] < 0 else int(worst.position[row]),
            "prototype_id": None if worst.id is None else str(worst.id[row]),
            "reasons": [
                (str(name), "" if np.isnan(difference) else _number(difference, "+"), share)
                for name, difference, share in zip(*(part[row] for part in reasons), strict=True)
                if share >= 0.02 * reasons.share[row, 0]
            ],
        }
        for row, position in enumerate(seen.worst_positions)
    ]


def _number(value: float, sign: str = "") -> str:
    return format(value, sign + (",.0f" if 1000 <= abs(value) < 1e9 else ".4g"))


def _percent(share: float) -> str:
    digits = np.format_float_positional(100 * share, precision=3, fractional=False, trim="-")
    return f"{digits}%"
