"""What each kind of search must give on any layout. `d` holds the oracle's (queries, rows)."""

import numpy as np
from numpy.testing import assert_array_equal

from pdd_stream.runtime.parallel import Threads
from pdd_stream.search.balls import Balls, all_rows, clear_slots
from pdd_stream.search.index import Index
from pdd_stream.search.layouts import lay_out
from pdd_stream.search.radii import BINS, count_shells


def make_index(rows, boxes, metric="euclidean", threads=2):
    layout = lay_out(rows, 0, metric, boxes, Threads(threads))
    return Index(layout, metric, Threads(threads), scratch_bytes=10**6)


def check_nearest(index, queries, d, ks=(1, 5, 130, 2000)):
    order = np.argsort(d, axis=1, kind="stable")
    ranked = np.take_along_axis(d, order, axis=1)
    for k in {min(k, len(index)) for k in ks}:
        distances, positions = index.nearest(queries, k)
        assert_array_equal(distances, ranked[:, :k])
        assert_array_equal(positions, order[:, :k])
        kth = ranked[:, k - 1]
        for bound in (np.inf, np.sort(kth)[len(kth) // 2]):
            found = index.kth_distance(queries, k, bounds=bound)
            assert_array_equal(found, np.where(kth <= bound, kth, np.inf))


def find_members(balls, index, live):
    """Return a mask (balls, slots) of the live rows in each ball."""
    words = np.zeros((len(balls), len(live)), np.int64)
    for batch in balls.find(index, live):
        owners = np.repeat(np.arange(len(balls))[batch.which], np.diff(batch.starts))
        words[owners, batch.leaves] = batch.words
    bits = np.unpackbits(words.view(np.uint8), axis=1, bitorder="little")
    assert not bits[:, len(index) :].any()
    return bits[:, : len(index)]


def check_balls(index, queries, d, rng):
    size, radii = len(index), rng.random(len(queries)) * np.median(d)
    sums = (d + radii[:, None])[:, index.positions_at(np.arange(size))]
    for dead in (np.zeros(size, bool), rng.random(size) < 0.3):
        live = all_rows(size)
        clear_slots(live, np.flatnonzero(dead))
        for limit in (0.0, sums[0, size // 3], np.median(d)):
            found = find_members(Balls(queries, radii, limit), index, live)
            assert_array_equal(found, (sums <= limit) & ~dead)


def check_shells(index, queries, d):
    shells = np.sort(d, axis=1)[:, [len(index) // 4, len(index) // 2]]
    inside = (d >= shells[:, :1]) & (d <= shells[:, 1:])
    for room in (0, len(index)):
        rooms = np.full(len(queries), room)
        counts, histograms, collected = count_shells(index, queries, shells, rooms, rooms > 0)
        assert_array_equal(counts["before"], (d < shells[:, :1]).sum(axis=1))
        assert_array_equal(counts["inside"], inside.sum(axis=1))
        if room:
            assert_array_equal(np.sort(collected), np.sort(d[inside]))
            continue
        assert_array_equal(histograms.sum(axis=1), inside.sum(axis=1))
        # The end of a bin, with the slack, is an upper bound on every row up to that bin.
        ends = np.linspace(*shells.T, BINS + 1)[1:].T * (1 + 1e-12) + counts["slack"][:, None]
        for own, mask, own_ends, bins in zip(d, inside, ends, histograms, strict=True):
            assert (np.sort(own[mask]).searchsorted(own_ends, "right") >= bins.cumsum()).all()


def check_min_score(index, queries, sums):
    """`sums` holds the oracle's d + r for each query and point."""
    lowest = sums.min(axis=1)
    for enough in (-np.inf, np.sort(lowest)[-4]):
        scores, winners = index.min_score(queries, Threads(2), enough)
        above = lowest > enough
        assert_array_equal(scores, sums[np.arange(len(sums)), winners])
        assert_array_equal(winners[above], sums.argmin(axis=1)[above])
        assert (scores[~above] <= enough).all()
