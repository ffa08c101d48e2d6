"""`write_report`: one HTML page about a model, with no scripts and nothing to fetch.

People pass the page on, so it names input files but never the folders that they lie in.
"""

import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from pdd_stream import __version__
from pdd_stream.audit.overview import Overview, Projection, gather_overview, overview_bytes
from pdd_stream.audit.time_axis import format_duration, format_time
from pdd_stream.audit.timelines import BINS, SEVERITIES, IncidentSummary, find_ends, name_group
from pdd_stream.model import Model, ScoreChunk
from pdd_stream.model.incidents import mark_alarms
from pdd_stream.model.intervals import GapOption, has_times
from pdd_stream.model.scoring import Scan, open_for_model, score_chunks
from pdd_stream.model.storage import TABLE_SUFFIXES
from pdd_stream.runtime.defaults import DEFAULT_MEMORY
from pdd_stream.runtime.errors import InputError, optional_module, whole_number
from pdd_stream.runtime.files import PathLike, atomic_path, check_output
from pdd_stream.runtime.memory import parse_memory
from pdd_stream.runtime.parallel import Threads
from pdd_stream.runtime.progress import Progress, ProgressOption
from pdd_stream.runtime.workdir import Workdir
from pdd_stream.tables import TableReader
from pdd_stream.tables.cache import copy_table

MAX_TEXT_LENGTH = 200
# A column is given as a reason if it has this much of the first reason's share.
MIN_REASON_SHARE = 0.02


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
    optional_module("jinja2", "report", "The report")
    optional_module("matplotlib", "report", "The report")
    from pdd_stream.audit.plots import draw_figures

    budget, pool, min_run = parse_memory(memory), Threads(threads), whole_number("min_run", min_run)
    table = None if data is None else open_for_model(model, data)
    inputs = [] if table is None else table.paths
    check_output(path, inputs)
    suffix = Path(path).suffix
    if suffix.lower() in {*TABLE_SUFFIXES, ".h5", ".hdf5"}:
        raise InputError(f"A report is a web page, but the name {path} says {suffix}; use .html.")

    projection, labels = Projection(model), label_files(inputs)
    overview, incidents, worst = None, None, []
    if table is not None:
        asked = gap is not None or (min_rows, min_run) != (1, 1)
        if asked or has_times(table) or table.spec.channel_axis is not None:
            incidents = IncidentSummary(model, table, gap, min_rows)
        resources = (budget, pool, Progress(progress))
        overview = _read_data(model, table, projection, incidents, min_run, *resources)
        worst = _describe_worst(model, table, overview, labels)

    page = _fill_template(
        fractions=incidents is None or incidents.needs_fractions,
        model=model.summary(),
        overview=overview,
        incidents=incidents,
        joining=incidents and _describe_joining(incidents, min_run),
        projected=projection.projected,
        inputs=list(labels.values()),
        index_name=None if table is None else table.index_name,
        worst=worst,
        **draw_figures(model, projection, overview, pool),
    )
    with atomic_path(path, inputs) as unfinished:
        unfinished.write_text(page, encoding="utf-8", errors="backslashreplace")


def label_files(paths: list[str]) -> dict[str, str]:
    """Return for each path a label that tells it from the others, but not where it lies.

    That is the file's name. Files of one name also show their folders below the one that they
    share, as in "pump-1/today.csv". If that would show whose homes they are in, they are numbered.
    """
    full = {path: Path(os.path.abspath(path)) for path in paths}
    if len({file.name for file in full.values()}) == len(full):
        return {path: file.name for path, file in full.items()}
    folders = set.intersection(*(set(file.parents) for file in full.values()))
    shared = max(folders, key=lambda folder: len(folder.parts), default=Path())
    # Homes lie in the root, in a folder such as /home, or beside this user's own.
    if len(shared.parts) > 2 and shared not in Path(os.path.expanduser("~")).parents:
        return {path: file.relative_to(shared).as_posix() for path, file in full.items()}
    return {path: f"{full[path].name} (file {number})" for number, path in enumerate(full, 1)}


def _read_data(
    model: Model,
    table: TableReader,
    projection: Projection,
    incidents: IncidentSummary | None,
    min_run: int,
    memory: int,
    threads: Threads,
    progress: Progress,
) -> Overview:
    """Score the data once for the overview, and read it again if there are incidents to draw."""
    reserved = overview_bytes(model) + (incidents.reserved if incidents else 0)
    scan = Scan.within(table, memory, "the report", reserved)
    if incidents is None:
        return gather_overview(model, score_chunks(model, scan, threads, progress), projection)

    def find_incidents(chunks: Iterator[ScoreChunk], folder: Path) -> Iterator[ScoreChunk]:
        for chunk, alarm in mark_alarms(chunks, min_run, folder):
            incidents.add(chunk, alarm)
            yield chunk

    with closing(Workdir(None)) as scratch:
        if table.one_shot:
            copy = copy_table(table, lambda: scratch.folder("spool"), memory // 2)
            scan = Scan.within(copy, memory, "the report", reserved)
        chunks = score_chunks(model, scan, threads, progress)
        overview = gather_overview(
            model, find_incidents(chunks, scratch.folder("runs")), projection
        )
        peaks = incidents.finish(scan, threads, progress)
    # One long incident would otherwise fill the whole list of highest scores.
    return replace(overview, worst=peaks.explain(projection)) if incidents.listed else overview


def _describe_joining(incidents: IncidentSummary, min_run: int) -> str:
    """Say which alarms count as one incident."""
    table, gap, min_rows = incidents.table, incidents.finder.gap, incidents.finder.min_rows
    whose = "" if table.group_name is None else " of a group"
    rows = f"{gap.size:,} {'row' if gap.size == 1 else 'rows'}"
    apart = format_duration(gap.size) if gap.timed else rows
    text = f"Alarms{whose} at most {apart} apart are one incident."
    if table.spec.channel_axis is not None:
        text = "The alarms of an image are one incident."
    if min_run > 1:
        text += f" An alarm takes a run of {min_run:,} rejected rows."
    if min_rows > 1:
        text += f" Incidents of fewer than {min_rows:,} alarms are left out."
    return text


def _describe_worst(
    model: Model, table: TableReader, overview: Overview, labels: dict[str, str]
) -> list[dict[str, Any]]:
    """Return the lines of the table of highest scores."""
    worst, explanation = overview.worst, overview.worst.explanation
    reasons = explanation.top()
    p_values = model._calibration.p_value(explanation.score) if model._calibration else None
    return [
        {
            "row": row,
            "file": file and labels.get(file, os.path.basename(file)),
            "id": worst.ids[at],
            "score": explanation.score[at],
            "p_value": None if p_values is None else p_values[at],
            "rejected": explanation.label[at] < 0,
            "prototype": None if explanation.prototype[at] < 0 else int(explanation.position[at]),
            "prototype_id": None if explanation.id is None else explanation.id[at],
            "reasons": [
                (str(name), "" if np.isnan(difference) else _format_number(difference, "+"), share)
                for name, difference, share in zip(*(part[at] for part in reasons), strict=True)
                if share >= MIN_REASON_SHARE * reasons.share[at, 0]
            ],
        }
        for at, (file, row) in enumerate(table.locate(worst.positions))
    ]


def _fill_template(fractions: bool, **facts: Any) -> str:
    """Return the page, with all text escaped. Times keep parts of a second if `fractions`."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (files(__package__) / name).read_text("utf-8")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(
        count="{:,}".format,
        number=_format_number,
        percent=_format_percent,
        factor=_format_factor,
        short=_shorten,
        time=partial(format_time, fractions=fractions),
        duration=format_duration,
        group=name_group,
        ends=find_ends,
    )
    template = environment.get_template("report.html")
    return template.render(version=__version__, bins=BINS, severities=SEVERITIES, **facts)


def _format_number(value: float, sign: str = "") -> str:
    return format(value, sign + (",.0f" if 1000 <= abs(value) < 1e9 else ".4g"))


def _format_percent(share: float) -> str:
    digits = np.format_float_positional(100 * share, precision=3, fractional=False, trim="-")
    return f"{digits}%"


def _format_factor(factor: float) -> str:
    if factor == np.inf:
        return "∞"
    style = ".2f" if factor < 10 else ",.0f" if factor < 1e6 else ".2g"
    return f"{factor:{style}}×"


def _shorten(text: str) -> str:
    return text if len(text) <= MAX_TEXT_LENGTH else f"{text[:MAX_TEXT_LENGTH]}…"
