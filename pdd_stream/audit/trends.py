"""How each machine's scores have moved over the nights of a job, for the report."""

from collections import deque
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from pdd_stream.audit.axis import draw_bar, draw_line

MAX_NIGHTS = 120
MAX_TRENDS = 200
MAX_TICKS = 7
# A machine is ranked by its median over this many of its last nights, so one odd night cannot lead.
RECENT_NIGHTS = 3
_FIGURES = ("median_reference_score", "median_score", "rows", "alarms", "incidents")


class Trend(NamedTuple):
    """One machine's nights.

    Attributes:
        first, last: its median score on its first night and on its last few, in thresholds.
        alarm_share: the share of its rows that were alarms, over all the nights.
        paths: by CSS class and in a box of 1000 by 100, the threshold, a mark for each night with
            an incident, and its median score under each night's model and under the reference.
    """

    name: str
    creeps: bool
    first: float
    last: float
    alarm_share: float
    paths: dict[str, str]


class Trends:
    """The latest nights of a job's history, and the machines that creep.

    Args:
        nights: the lines of `history.csv`, oldest first. Numbers may be text, and blank if unknown.
        creep: the `group`, the `columns` and the `since` of each machine that creeps.
    """

    def __init__(
        self, nights: Iterable[Mapping[str, Any]], creep: Iterable[Mapping[str, Any]] = ()
    ) -> None:
        self.creep = list(creep)
        self._numbers: dict[str, int] = {}
        # For each run: its date, its name, the numbers of its machines, and their figures.
        self._runs: deque[tuple[str, str, np.ndarray, np.ndarray]] = deque(maxlen=MAX_NIGHTS)
        for run, lines in groupby(nights, lambda line: line["run"]):
            machines, figures = [], []
            for line in lines:
                machines.append(self._numbers.setdefault(line["group"], len(self._numbers)))
                figures.append([np.nan if line[key] == "" else line[key] for key in _FIGURES])
            date, name = str(line["time"])[:10], f"run {str(run).partition('_')[0].lstrip('0')}"
            self._runs.append((date, name, np.array(machines), np.array(figures, np.float32)))
        self.n_nights, self.n_machines = len(self._runs), len(self._numbers)

    def make_ticks(self) -> list[tuple[float, str]]:
        """Return some of the nights, the last among them, as a share of the axis and a label."""
        nights = range(self.n_nights - 1, -1, -self.n_nights // MAX_TICKS)
        labels = [self._runs[night][0] for night in nights]
        if len(set(labels)) < len(labels):
            labels = [self._runs[night][1] for night in nights]
        shares = [(night + 0.5) / self.n_nights for night in nights]
        return list(zip(shares, labels, strict=True))

    def rank(self) -> list[Trend]:
        """Return the trends: first the machines that creep, and then the farthest from normal."""
        figures = np.full((self.n_machines, len(_FIGURES), self.n_nights), np.nan, np.float32)
        for night, (_, _, machines, values) in enumerate(self._runs):
            figures[machines, :, night] = values
        creeping = {entry["group"] or "" for entry in self.creep}
        scores = {
            name: _choose_scores(*own[:2]) for name, own in zip(self._numbers, figures, strict=True)
        }
        names = [name for name in scores if len(scores[name])]
        names.sort(key=lambda name: (name not in creeping, -_measure_recent(scores[name])))
        return [
            _draw_trend(name, name in creeping, figures[self._numbers[name]])
            for name in names[:MAX_TRENDS]
        ]


def _choose_scores(reference: np.ndarray, present: np.ndarray) -> np.ndarray:
    """Return the known scores under the reference, or the others until a machine has one."""
    scores = present if np.isnan(reference).all() else reference
    return scores[~np.isnan(scores)]


def _measure_recent(scores: np.ndarray) -> float:
    return float(np.median(scores[-RECENT_NIGHTS:]))


def _draw_trend(name: str, creeps: bool, figures: np.ndarray) -> Trend:
    reference, present, rows, alarms, incidents = figures.astype(np.float64)
    scores, both = _choose_scores(reference, present), figures[:2]
    top = both[np.isfinite(both)].max(initial=1.2)
    x = 1000 * (np.arange(len(rows)) + 0.5) / len(rows)
    paths = {
        "limit": f"M0 {85 - 80 / top:.1f}H1000",
        "level2": "".join(draw_bar(at - 3, at + 3, 12, 100) for at in x[incidents > 0].tolist()),
        "expected": draw_line(x, 85 - 80 * present / top),
        "seen": draw_line(x, 85 - 80 * reference / top),
    }
    alarm_share = np.nansum(alarms) / max(np.nansum(rows), 1)
    return Trend(name, creeps, scores[0], _measure_recent(scores), alarm_share, paths)
