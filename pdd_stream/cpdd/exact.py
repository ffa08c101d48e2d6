"""CPDD: the paper's Figure 1, the exact greedy cover in which every inlier is a candidate.

Each row keeps only its radius and an upper bound on its gain. A round takes the candidates with
the highest bounds, counts their true gains, and chooses among them for as long as the best of
them beats the *rival*, the best bound left outside. So the result is the paper's, whatever the
memory.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pdd_stream.cpdd.coverage import Coverage, PendingMarks
from pdd_stream.cpdd.greedy import NO_LIMIT, NO_RIVAL
from pdd_stream.cpdd.problem import Problem, Prototypes, TooManyPrototypes
from pdd_stream.kernels.selection import greedy as kernels
from pdd_stream.kernels.selection.greedy import CANDIDATE, CLOCK, Queue
from pdd_stream.runtime.parallel import slices
from pdd_stream.search.bitmaps import count_live
from pdd_stream.search.partitioned import PartitionState, Visit, ball_reach
from pdd_stream.search.searcher import PAIR_BYTES, Searcher

# The bound of an inlier whose gain has never been counted.
UNKNOWN_GAIN = NO_LIMIT
# CPDD has no iterations, so this field of a candidate is free for the number of its partition.
PART = "born"


class Shortlist(NamedTuple):
    """Some candidates, as records of the type `CANDIDATE`, and their points."""

    candidates: np.ndarray
    points: np.ndarray

    def select_best(self, count: int) -> "Shortlist":
        order = _rank(self.candidates)[:count]
        return Shortlist(self.candidates[order], self.points[order])


def cover_exactly(
    problem: Problem, coverage: Coverage, start: Prototypes, stage: int
) -> Prototypes:
    """Return the prototypes of `start`, followed by those that complete the cover."""
    index, run, eta = problem.index, problem.index.run, problem.options.eta
    n_inliers = _record_radii(problem, coverage.state)
    goal = np.inf if eta == 1 else round(eta * n_inliers, 6)

    name = problem.checkpoint_name(f"stage-{stage}")
    saved = run.checkpoints.load(name)
    chosen = Prototypes.from_checkpoint(saved) if saved else start
    coverage.add(chosen)

    size = min(max(index.size // 16, 1024), index.plan.batch_rows // 2)
    counted = np.zeros(0, CANDIDATE)
    with run.progress.phase("choosing prototypes", n_inliers) as report:
        while True:
            shortlist, n_covered = _find_highest_bounds(coverage, counted, size + 1)
            report(min(n_covered, n_inliers))
            if n_covered >= goal or not len(shortlist.candidates):
                return chosen
            rival = shortlist.candidates[size:] if len(shortlist.candidates) > size else NO_RIVAL
            shortlist = _count_gains(coverage, shortlist.select_best(size))
            new = _choose(coverage, shortlist, rival, goal - n_covered)
            counted, chosen = shortlist.candidates, Prototypes.concatenate([chosen, new])
            coverage.add(new)
            run.rounds += 1
            if len(chosen) > problem.max_size:
                still_needed = max(n_inliers - n_covered, 0) / new.gains[-1]
                raise TooManyPrototypes(problem.theta, len(chosen) + still_needed)
            if len(new):
                run.save_if_due(name, chosen.to_checkpoint)


def _record_radii(problem: Problem, state: PartitionState) -> int:
    """Store every row's radius and return the number of inliers: the paper's steps 1 and 2."""
    index, run = problem.index, problem.index.run
    n_inliers = n_measured = 0
    with run.progress.phase("measuring radii", index.size) as report:
        for number, part in enumerate(index.parts):
            name = problem.checkpoint_name(f"radii-{number}")
            saved = run.checkpoints.load(name)
            radii = saved["radii"] if saved else np.empty(part.size)
            if not saved:
                partition = part.load(run.threads)
                run.bytes_read += part.cost(positions=False)
                for batch in slices(part.size, index.plan.batch_rows):
                    points = partition.points_at(np.arange(batch.start, batch.stop))
                    radii[batch] = problem.radius_finder(points, problem.theta)
                    report(n_measured + batch.stop)
                del partition
                run.save(name, {"radii": radii})
            state.put(f"radii-{number}", radii)
            n_inliers += int(np.count_nonzero(radii <= problem.theta))
            n_measured += part.size
    run.candidates = max(run.candidates, index.size)
    return n_inliers


def _rank(candidates: np.ndarray) -> np.ndarray:
    """Order candidates by falling gain. Ties go to the smaller radius, then to the earlier row."""
    return np.lexsort((candidates["position"], candidates["radius"], -candidates["gain"]))


def _find_highest_bounds(
    coverage: Coverage, counted: np.ndarray, size: int
) -> tuple[Shortlist, int]:
    """Return the `size` candidates with the highest bounds, and the number of covered rows.

    The same sweep stores the gains that the last round `counted` as the new bounds.
    """
    index = coverage.index
    visits = (
        Visit(part, (coverage.pending_marks(part), counted[counted[PART] == part], size))
        for part in range(len(index.parts))
    )
    best, n_covered = Shortlist(counted[:0], np.empty((0, index.plan.width))), index.size
    for _, (found, n_live) in index.sweep(_shortlist_partition, visits, positions=True):
        best = Shortlist(*map(np.concatenate, zip(best, found, strict=True))).select_best(size)
        n_covered -= n_live
    coverage.clear_pending()
    return best, n_covered


def _shortlist_partition(
    searcher: Searcher, marks: PendingMarks, counted: np.ndarray, size: int
) -> tuple[Shortlist, int]:
    state, partition = marks.state, searcher.partition
    radii = state.get(f"radii-{marks.part}")
    gains = state.get(f"gains-{marks.part}")
    assert radii is not None
    if gains is None:
        gains = np.where(radii <= marks.limit, UNKNOWN_GAIN, np.int64(0))
    gains[counted["slot"]] = counted["gain"]
    state.put(f"gains-{marks.part}", gains)

    best = np.zeros(0, CANDIDATE)
    for piece in slices(len(gains), 2 * size):
        min_gain = best["gain"][-1] if len(best) == size else 1
        slots = piece.start + np.flatnonzero(gains[piece] >= min_gain)
        new = np.zeros(len(slots), CANDIDATE)
        new["slot"], new["gain"], new["radius"] = slots, gains[slots], radii[slots]
        new["position"], new[PART] = partition.positions_at(slots), marks.part
        best = np.concatenate([best, new])
        best = best[_rank(best)[:size]]
    return Shortlist(best, partition.points_at(best["slot"])), count_live(marks.apply(searcher))


def _plan_ball_visits(coverage: Coverage, shortlist: Shortlist) -> Iterator[Visit]:
    radii = shortlist.candidates["radius"]
    reach = ball_reach(radii, coverage.limit)
    visits = coverage.index.query_visits(shortlist.points, reach, 16, lambda sent: (radii[sent],))
    for visit in visits:
        yield visit._replace(arguments=(*visit.arguments, coverage.pending_marks(visit.part)))


def _count_gains(coverage: Coverage, shortlist: Shortlist) -> Shortlist:
    """Replace the bounds by true gains, and return the shortlist in its new order."""
    candidates, visits = shortlist.candidates, _plan_ball_visits(coverage, shortlist)
    candidates["gain"] = candidates["length"] = 0
    for visit, (gains, lengths) in coverage.index.sweep(_count_partition_gains, visits):
        candidates["gain"][visit.note] += gains
        candidates["length"][visit.note] += lengths
    return shortlist.select_best(len(candidates))


def _count_partition_gains(
    searcher: Searcher, points: np.ndarray, radii: np.ndarray, marks: PendingMarks
) -> tuple[np.ndarray, np.ndarray]:
    return searcher.gains(points, radii, marks.limit, marks.apply(searcher))


def _choose(
    coverage: Coverage, shortlist: Shortlist, rival: np.ndarray, max_covered: float
) -> Prototypes:
    """Choose greedily until `max_covered` more rows are covered: the paper's step 5.

    Only the candidates that rank ahead of the rival, and whose balls fit in memory, take part.
    """
    candidates, plan = shortlist.candidates, coverage.index.plan
    rival_rank = int(np.argmax(_rank(np.concatenate([candidates, rival])) == len(candidates)))
    n_ahead = min(rival_rank, int(np.count_nonzero(candidates["gain"])))
    fits = np.cumsum(candidates["length"]) <= plan.scratch_bytes // PAIR_BYTES
    count = min(n_ahead, int(np.count_nonzero(fits)))
    if count > 1:
        if count < n_ahead:
            rival = candidates[count : count + 1].copy()
        queue = _build_queue(coverage, Shortlist(candidates[:count], shortlist.points[:count]))
        kernels.requeue(queue, False)
        kernels.drain(queue, rival, NO_LIMIT, float(max_covered))
        numbers, gains = queue.picks[: queue.clock["chosen"][0]].T
    else:
        # The best candidate can be chosen without its ball, however large that is.
        numbers = np.arange(min(n_ahead, 1))
        gains = candidates["gain"][numbers]
        candidates["gain"][numbers] = 0
    points, picked = shortlist.points[numbers].astype(f"f{plan.itemsize}"), candidates[numbers]
    return Prototypes(points, picked["radius"], picked["position"], gains.astype(np.float64))


def _build_queue(coverage: Coverage, shortlist: Shortlist) -> Queue:
    """Gather the candidates' balls from all partitions, with their leaves numbered anew."""
    candidates, visits = shortlist.candidates, _plan_ball_visits(coverage, shortlist)
    candidates["start"] = np.cumsum(candidates["length"]) - candidates["length"]
    next_free = candidates["start"].copy()
    leaves, words = np.empty((2, candidates["length"].sum()), np.int64)
    for visit, found in coverage.index.sweep(_find_partition_balls, visits):
        lengths, part_leaves, part_words = found
        places = np.repeat(next_free[visit.note] - np.cumsum(lengths) + lengths, lengths)
        places += np.arange(len(places))
        leaves[places], words[places] = part_leaves + np.int64(visit.part << 32), part_words
        next_free[visit.note] += lengths
    distinct, renumbered = np.unique(leaves, return_inverse=True)
    counters = np.zeros(1, CLOCK)
    counters["drawn"] = len(candidates)
    heap, picks = np.empty((2, len(candidates), 2), np.int64)
    # Balls hold uncovered rows only, so every bit in them starts live.
    live = np.full(len(distinct), -1, np.int64)
    return Queue(candidates, heap, counters, renumbered.astype(np.int32), words, live, picks, 0.0)


def _find_partition_balls(
    searcher: Searcher, points: np.ndarray, radii: np.ndarray, marks: PendingMarks
) -> list[np.ndarray]:
    pieces = [
        (np.diff(batch.starts), batch.leaves.copy(), batch.words.copy())
        for batch in searcher.balls(points, radii, marks.limit, marks.apply(searcher))
    ]
    return [np.concatenate(column) for column in zip(*pieces, strict=True)]
