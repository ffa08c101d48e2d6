"""The report: one HTML page about a model, with no scripts and nothing to fetch."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from pdd_stream import __version__
from pdd_stream.audit.night import NightStory, group_of
from pdd_stream.audit.overview import (
    Histogram,
    Overview,
    View,
    accepted_by_first,
    curve_steps,
    overview,
    overview_bytes,
)
from pdd_stream.audit.timelines import BINS, SEVERITIES, ends_of, fleet_outline
from pdd_stream.audit.times import duration, written
from pdd_stream.model import Model, ScoreChunk
from pdd_stream.model.alarms.gaps import Gap, GapOption, has_times
from pdd_stream.model.reading import Reading, table_for
from pdd_stream.model.scoring import score_chunks
from pdd_stream.results.runs import with_alarms
from pdd_stream.runtime.budget import parse_memory
from pdd_stream.runtime.disk.files import PathLike, atomic_path, check_output
from pdd_stream.runtime.disk.workdir import Workdir
from pdd_stream.runtime.errors import optional_module, whole_number
from pdd_stream.runtime.options import DEFAULT_MEMORY
from pdd_stream.runtime.progress import Progress, ProgressOption
from pdd_stream.runtime.threads import Threads
from pdd_stream.store.spools.spooling import spool
from pdd_stream.tables import Table

LONGEST_TEXT = 200


def write_report(
    model: Model,
    path: PathLike,
    data: Any = None,
    *,
    gap: GapOption = None,
    min_rows: int = 1,
    min_run: int = 1,
    memory: str | float = DEFAULT_MEMORY,
    threads: int | None = None,
    progress: ProgressOption = None,
) -> None:
    """Write a page that describes the model and, if given, how it scores `data`.

    It opens with the incidents if the data has a time index or is of images, or if any of `gap`,
    `min_rows` and `min_run` is given. Those are as in `write_scores`. The data is then read twice.
    """
    jinja2 = optional_module("jinja2", "report", "The report")
    optional_module("matplotlib", "report", "The report")
    budget, pool, min_run = parse_memory(memory), Threads(threads), whole_number("min_run", min_run)
    table = None if data is None else table_for(model, data)
    inputs = [] if table is None else table.paths
    check_output(path, inputs)
    view, seen, night = View(model), None, None
    if table is not None:
        asked = gap is not None or (min_rows, min_run) != (1, 1)
        if asked or has_times(table) or table.recipe.channel_axis is not None:
            night = NightStory(model, table, gap, min_rows)
        seen = _look(model, table, view, night, min_run, budget, pool, Progress(progress))

    templates = jinja2.FunctionLoader(lambda name: (files(__package__) / name).read_text("utf-8"))
    environment = jinja2.Environment(
        loader=templates, autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters.update(
        count="{:,}".format, number=_number, percent=_percent, times=_times, short=_short
    )
    environment.filters.update(group=group_of, ends=ends_of, duration=duration, fleet=fleet_outline)
    environment.filters["written"] = partial(written, fine=night is None or night.fine)
    page = environment.get_template("report.html").render(
        model=model.summary(),
        version=__version__,
        seen=seen,
        projected=view.projected,
        inputs=[str(one) for one in inputs],
        index_name=None if table is None else table.index_name,
        worst=[] if table is None or seen is None else _worst_rows(model, table, seen),
        night=night,
        **(_night_facts(night, min_run) if night else {}),
        **_figures(model, view, seen, pool),
    )
    with atomic_path(path, inputs) as unfinished:
        unfinished.write_text(page, encoding="utf-8", errors="backslashreplace")


def _look(
    model: Model,
    table: Table,
    view: View,
    night: NightStory | None,
    min_run: int,
    memory: int,
    threads: Threads,
    progress: Progress,
) -> Overview:
    """Make the passes over the data."""
    reserved = overview_bytes(model) + (night.reserved if night else 0)
    reading = Reading.within(table, memory, "the report", reserved)
    if night is None:
        return overview(model, score_chunks(model, reading, threads, progress), view)

    def watched(chunks: Iterator[ScoreChunk], scratch: Path) -> Iterator[ScoreChunk]:
        for chunk, alarm in with_alarms(chunks, min_run, scratch):
            night.add(chunk, alarm)
            yield chunk

    with closing(Workdir(None)) as scratch:
        if table.one_shot:
            copy = spool(table, lambda: scratch.folder("spool"), memory // 2)
            reading = Reading.within(copy, memory, "the report", reserved)
        chunks = score_chunks(model, reading, threads, progress)
        seen = overview(model, watched(chunks, scratch.folder("runs")), view)
        peaks = night.finish(reading, threads, progress)
    return replace(seen, worst=peaks.result(view)) if night.listed else seen


def _night_facts(night: NightStory, min_run: int) -> dict[str, Any]:
    table, least = night.table, night.finder.min_rows
    whose = "" if table.group_name is None else " of a group"
    joining = f"Alarms{whose} {_apart(night.finder.gap)} are one incident."
    if table.recipe.channel_axis is not None:
        joining = "The alarms of an image are one incident."
    joining += f" An alarm takes a run of {min_run:,} rejected rows." * (min_run > 1)
    joining += f" Incidents of fewer than {least:,} alarms are left out." * (least > 1)
    axis = night.axis
    span = axis and list(np.array([axis.low, axis.high], "M8[us]" if axis.dated else "m8[us]"))
    return {"joining": joining, "span": span, "bins": BINS, "severities": SEVERITIES}


def _apart(gap: Gap) -> str:
    rows = f"{gap.size:,} {'row' if gap.size == 1 else 'rows'}"
    return f"at most {duration(gap.size) if gap.timed else rows} apart"


def _figures(model: Model, view: View, seen: Overview | None, threads: Threads) -> dict[str, Any]:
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
    model: Model, seen: Overview | None, threads: Threads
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


def _worst_rows(model: Model, table: Table, seen: Overview) -> list[dict[str, Any]]:
    worst, reasons = seen.worst.explanation, seen.worst.explanation.top()
    p_values = model.calibration.p_value(worst.score) if model.calibration else None
    return [
        {
            "where": table.describe_row(int(position)),
            "id": seen.worst.ids[row],
            "score": worst.score[row],
            "p_value": None if p_values is None else p_values[row],
            "rejected": worst.label[row] < 0,
            "prototype": None if worst.prototype[row] < 0 else int(worst.position[row]),
            "prototype_id": None if worst.id is None else worst.id[row],
            "reasons": [
                (str(name), "" if np.isnan(difference) else _number(difference, "+"), share)
                for name, difference, share in zip(*(part[row] for part in reasons), strict=True)
                if share >= 0.02 * reasons.share[row, 0]
            ],
        }
        for row, position in enumerate(seen.worst.positions)
    ]


def _number(value: float, sign: str = "") -> str:
    return format(value, sign + (",.0f" if 1000 <= abs(value) < 1e9 else ".4g"))


def _times(peak: float) -> str:
    digits = 2 if peak < 10 else 0
    return "∞" if peak == np.inf else f"{peak:,.{digits}f}×" if peak < 1e6 else f"{peak:.2g}×"


def _short(text: str) -> str:
    return text if len(text) <= LONGEST_TEXT else f"{text[:LONGEST_TEXT]}…"


def _percent(share: float) -> str:
    digits = np.format_float_positional(100 * share, precision=3, fractional=False, trim="-")
    return f"{digits}%"
