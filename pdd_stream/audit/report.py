"""`write_report`: one HTML page about a model, with no scripts and nothing to fetch.

People pass the page on, so it names input files but never the folders that they lie in.
"""

import os
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from pdd_stream import __version__
from pdd_stream.audit.axis import BINS, SECOND, format_duration, format_index
from pdd_stream.audit.overview import Overview
from pdd_stream.audit.timelines import PEAK_LEVELS, IncidentSummary, IncidentSurvey, name_group
from pdd_stream.audit.trends import Trends
from pdd_stream.model import Incident, Model
from pdd_stream.model.alarms import mark_alarms
from pdd_stream.model.fitted import as_fitted
from pdd_stream.model.incidents import IncidentFinder
from pdd_stream.model.intervals import GapOption
from pdd_stream.model.scoring import Scan, score_chunks
from pdd_stream.model.storage import TABLE_SUFFIXES
from pdd_stream.model.temporal import SYMPTOMS, UNUSUAL, goes_against
from pdd_stream.runtime.errors import InputError, optional_module
from pdd_stream.runtime.files import PathLike, atomic_path, check_output
from pdd_stream.runtime.parameters import DEFAULT_MEMORY, SEVERE, whole_number
from pdd_stream.runtime.paths import as_path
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
    once_in: GapOption = None,
    incidents: Iterable[Incident] | None = None,
    trends: Trends | None = None,
    memory: str | float = DEFAULT_MEMORY,
    threads: int | None = None,
    progress: ProgressOption = None,
) -> None:
    """HTML report: write one page about a model and how it scores some rows.

    The page has no scripts and fetches nothing, so it can be mailed. It shows the model's summary,
    a histogram of scores, the prototypes over a sample of the rows, and the highest scores with
    their reasons. It needs the `report` extra.

    The page opens with incidents if the rows are images or have a clock, or if an option about
    incidents is given. A clock is an index of times, or of numbers in order, such as cycles. The
    data is then read twice. The page lists the 20 worst incidents and the groups that fell silent,
    and adds a timeline for each of up to 1,000 groups, and the blamed columns around the worst
    incidents.

    The picture of the rows has two dimensions, so rows of a wider table that look close in it may
    be far apart.

    Parameters
    ----------
    model : Model
        The model to describe.
    path : str or path
        The page to write. It appears whole or not at all.
    data : table, optional
        Rows to score: anything that `open_table` takes. Without them the model is shown alone.
    gap, min_rows, min_run, once_in
        Which rejected rows are alarms, and which incidents they form, as in `write_scores`.
    incidents : iterable of Incident, optional
        Incidents to list, the worst first, in place of those found in `data` alone. Give a
        monitor's, so that an incident which began before these rows is shown whole. The table of
        highest scores still has the peaks of the incidents in `data` alone.
    trends : Trends, optional
        Each machine's earlier nights. The nightly job passes its history here.
    memory, threads, progress
        As in `Model.anomaly_score`.

    Raises
    ------
    InputError
        If `path` is an input or has the name of a table format, if the data does not fit the
        model, or if `memory` is too small.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import numpy as np
    >>> import pdd_stream as ps
    >>> rows = np.random.default_rng(0).normal(size=(2000, 3))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     page = pathlib.Path(folder, "report.html")
    ...     ps.write_report(ps.fit(rows), page, [[0, 0, 0], [0, 9, 0]])
    ...     print("1 of 2 rows" in page.read_text("utf-8"))
    True
    """
    optional_module("jinja2", "report", "The report")
    optional_module("matplotlib", "report", "The report")
    from pdd_stream.audit.plots import draw_figures

    run, fitted = Run(memory, threads, progress), as_fitted(model)
    min_run = whole_number("min_run", min_run)
    table = None if data is None else fitted.open(data)
    path, inputs = as_path(path), [] if table is None else table.paths
    check_output(path, inputs)
    suffix = Path(path).suffix
    if suffix.lower() in {*TABLE_SUFFIXES, ".h5", ".hdf5"}:
        raise InputError(f"A report is a web page, but the name {path} says {suffix}; use .html.")

    overview, labels = Overview(fitted), _label_files(inputs)
    summary, worst = None, []
    if table is not None:
        is_asked = (gap, min_rows, min_run, once_in, incidents) != (None, 1, 1, None, None)
        is_asked |= table.spec.channel_axis is not None
        kind = table.id_types.get("index", np.dtype(str)).kind
        survey = None
        if is_asked or kind in "Mmiuf":
            survey = IncidentSurvey(IncidentFinder(fitted, table, gap, min_rows, once_in), kind)
        with run:
            scan = _score_data(table, overview, survey, min_run, run)
            if survey and (is_asked or survey.has_clock):
                summary = IncidentSummary(survey, incidents)
                summary.read_again(scan, overview, run)
        worst = overview.describe_worst()
        places = table.locate(np.array([row["position"] for row in worst], np.int64))
        for row, (file, number) in zip(worst, places, strict=True):
            row.update(row=number, file=file and labels.get(file, os.path.basename(file)))
    elif fitted.calibration:
        overview.count_scores(fitted.calibration.scores)

    page = _load_template(fractions=summary is None or summary.step < SECOND).render(
        model=model.summary(),
        table=table,
        overview=overview,
        worst=worst,
        incidents=summary,
        trends=trends,
        min_run=min_run,
        once_in=once_in,
        inputs=list(labels.values()),
        **draw_figures(overview, run.threads),
    )
    with atomic_path(path, inputs) as unfinished:
        unfinished.write_text(page, encoding="utf-8", errors="backslashreplace")


def _score_data(
    table: TableReader, overview: Overview, survey: IncidentSurvey | None, min_run: int, run: Run
) -> Scan:
    """Make the first pass, and return the scan with which the incidents can have their second."""
    reserved = overview.reserved + (survey.reserved if survey else 0)
    scan = Scan.within(table, run.memory, "the report", reserved)
    if survey and table.one_shot:
        copy = copy_table(table, lambda: run.workdir.folder("spool"), run.memory // 2)
        scan = Scan.within(copy, run.memory, "the report", reserved)
    chunks = score_chunks(overview.fitted, scan, run.threads, run.progress)
    for chunk, alarm in mark_alarms(chunks, min_run, run.workdir.folder("runs")):
        overview.add(chunk)
        if survey:
            survey.add(chunk, alarm)
    return scan


def _label_files(paths: list[str]) -> dict[str, str]:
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


@cache
def _load_template(fractions: bool) -> Any:
    """Return the page, which escapes all text. Times keep parts of a second if `fractions`."""
    import jinja2

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.loader = jinja2.PackageLoader("pdd_stream", "audit")
    environment.globals.update(version=__version__, bins=BINS, severe=SEVERE, levels=PEAK_LEVELS)
    environment.globals.update(peak_shows_symptom=_peak_shows_symptom)
    environment.filters.update(
        count="{:,}".format,
        number=_format_number,
        percent=_format_percent,
        factor=_format_factor,
        short=_shorten,
        time=partial(format_index, fractions=fractions),
        duration=format_duration,
        group=name_group,
    )
    return environment.get_template("report.html")


def _format_number(value: float, sign: str = "") -> str:
    if value != value:
        return "blank"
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


def _peak_shows_symptom(incident: Incident, column: str) -> bool:
    """Tell whether a column has readings at the peak that do not contradict its symptom."""
    if column not in incident.values:
        return False
    symptom = SYMPTOMS.index(incident.symptoms.get(column, SYMPTOMS[UNUSUAL]))
    return not goes_against(symptom, incident.values[column] - incident.expected[column])
