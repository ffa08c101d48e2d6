"""Telling whether rows are in an order, such as time, that makes neighbours alike."""

import math
from collections.abc import Callable

import numpy as np

from pdd_stream.preparing.census import Census, values_at
from pdd_stream.runtime.progress import Progress
from pdd_stream.store.plan import Plan

PAIRS = 1000
# The rows of interleaved machines are looked for among this many followers of so many rows.
REACH, ANCHORS = 512, 64
# Rows are ordered if neighbours are at most this far apart, as a share of what strangers are.
ORDERED_DISTANCE = 0.7

# Gives the rows from each of some ranks on, as (ranks, length, width).
Windows = Callable[[np.ndarray, int], np.ndarray]


def table_looks_ordered(census: Census, scaled: bool, seed: int) -> bool:
    table, run = census.table, census.run

    def windows(starts: np.ndarray, length: int) -> np.ndarray:
        ranks = (starts[:, None] + np.arange(length)).ravel()
        return values_at(table, census.positions(ranks), run).reshape(len(starts), length, -1)

    most = max(Plan(run.memory, table.width).block_rows, 64)
    images = table.recipe.channel_axis is not None
    return images or looks_ordered(windows, census.size, most, scaled, seed)


def looks_ordered(windows: Windows, rows: int, most: int, scaled: bool, seed: int) -> bool:
    """Whether rows lie markedly closer to some row just after them than to rows elsewhere.

    About `most` rows are held at a time.
    """
    count, rng = min(PAIRS, rows - 1, most), np.random.default_rng(seed)
    if count < 2:
        return False
    pairs = windows(rng.choice(rows - 1, count, replace=False), 2).astype(np.float64)
    origin = pairs[0, 0].copy()
    spread = np.abs(pairs - origin).mean(axis=(0, 1))
    unit = np.where(spread > 0, spread, 1) if scaled else spread.max(initial=0) or 1
    firsts, seconds = ((pairs - origin) / unit).transpose(1, 0, 2)
    strangers = np.roll(seconds, 1, axis=0)
    if _nearer(*(np.linalg.norm(firsts - other, axis=1) for other in (seconds, strangers))):
        return True

    # Wide rows get a shorter reach, so that this stays a small part of any run.
    reach = min(REACH, rows // 20, most, 2**15 // max(len(origin), 1))
    if reach < 2:
        return False
    near, far, last = [], [], None
    for start in rng.choice(rows - reach, min(ANCHORS + 1, rows - reach), replace=False):
        window = (windows(np.array([start]), reach + 1)[0] - origin) / unit
        if last is not None:
            near.append(np.linalg.norm(window[1:] - window[0], axis=1).min())
            far.append(np.linalg.norm(last[1:] - window[0], axis=1).min())
        last = window
    return _nearer(np.array(near), np.array(far))


def say_ordered(progress: Progress) -> None:
    progress.say(
        "Neighbouring rows are much closer than random pairs, so the rows seem ordered; "
        "holding out long blocks, since single rows would understate the false alarms."
    )


def _nearer(near: np.ndarray, far: np.ndarray) -> bool:
    # A sign test keeps small tables from seeming ordered by chance; the cap disarms outliers.
    signs, cap = np.sign(far - near), np.quantile(far, 0.9)
    return bool(
        signs.sum() > 4 * math.sqrt(np.count_nonzero(signs))
        and np.minimum(near, cap).sum() < ORDERED_DISTANCE * np.minimum(far, cap).sum()
    )
