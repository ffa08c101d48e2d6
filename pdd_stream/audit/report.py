"""`write_report`: one HTML page about a model, with no scripts and nothing to fetch.

People pass the page on, so it names input files but never the folders that they lie in.
"""

import os
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from pdd_stream import __version__
from pdd_stream.audit.overview import Overview
from pdd_stream.audit.time_axis import format_duration, format_time
from pdd_stream.audit.timelines import BINS, SEVERITIES, IncidentSummary, find_ends, name_group
from pdd_stream.model import Model
from pdd_stream.model.incidents import mark_alarms
from pdd_stream.model.intervals import GapOption, has_times
from pdd_stream.model.scoring import Scan, open_for_model, score_chunks
from pdd_stream.model.storage import TABLE_SUFFIXES
from pdd_stream.runtime.defaults import DEFAULT_MEMORY
from pdd_stream.runtime.errors import InputError, optional_module, whole_number
from pdd_stream.runtime.files import PathLike, atomic_path, check_output
from pdd_stream.runtime.progress import ProgressOption
from pdd_stream.runtime.run import Run
from pdd_stream.tables import TableReader
from pdd_stream.tables.cache import copy_table

MAX_TEXT_LENGTH = 200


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

    run, min_run = Run(memory, threads, progress), whole_number("min_run", min_run)
    table = None if data is None else open_for_model(model, data)
    inputs = [] if table is None else table.paths
    check_output(path, inputs)
    suffix = Path(path).suffix
    if suffix.lower() in {*TABLE_SUFFIXES, ".h5", ".hdf5"}:
        raise InputError(f"A report is a web page, but the name {path} says {suffix}; use .html.")

    overview, incidents, labels, worst = Overview(model), None, label_files(inputs), []
    if table is not None:
        asked = gap is not None or (min_rows, min_run) != (1, 1)
        if asked or has_times(table) or table.spec.channel_axis is not None:
            incidents = IncidentSummary(model, table, gap, min_rows)
        with run:
            _read_data(table, overview, incidents, min_run, run)
        worst = overview.worst.describe(overview.projection)
        places = table.locate(np.array([row["position"] for row in worst], np.int64))
        for row, (file, number) in zip(worst, places, strict=True):
            row.update(row=number, file=file and labels.get(file, os.path.basename(file)))
    elif model._calibration:
        overview.histogram.add(model._calibration.scores)

    page = _fill_template(
        fractions=incidents is None or incidents.needs_fractions,
        model=model.summary(),
        table=table,
        overview=overview,
        incidents=incidents,
        min_run=min_run,
        inputs=list(labels.values()),
        worst=worst,
        **draw_figures(overview, run.threads),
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
    table: TableReader,
    overview: Overview,
    incidents: IncidentSummary | None,
    min_run: int,
    run: Run,
) -> None:
    """Score the data once for the overview, and read it again if there are incidents to draw."""
    reserved = overview.reserved + (incidents.reserved if incidents else 0)
    scan = Scan.within(table, run.memory, "the report", reserved)
    if incidents and table.one_shot:
        copy = copy_table(table, lambda: run.workdir.folder("spool"), run.memory // 2)
        scan = Scan.within(copy, run.memory, "the report", reserved)
    chunks = score_chunks(overview.model, scan, run.threads, run.progress)
    for chunk, alarm in mark_alarms(chunks, min_run, run.workdir.folder("runs")):
        overview.add(chunk)
        if incidents:
            incidents.add(chunk, alarm)
    if incidents:
        peaks = incidents.finish(scan, run.threads, run.progress)
        # One long incident would otherwise fill the whole list of highest scores.
        overview.worst = peaks if incidents.listed else overview.worst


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
