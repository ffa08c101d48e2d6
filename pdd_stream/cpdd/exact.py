"""CPDD: the paper's Figure 1, the exact greedy cover in which every inlier is a candidate.

Each row keeps only its radius and an upper bound on its gain. A round takes the candidates with
the highest bounds, counts their true gains, and chooses among them for as long as the best of
them beats the *rival*, the best bound left outside. So the result is the paper's, whatever the
memory.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from pdd_stream.cpdd.coverage import Coverage, PartitionState, PendingMarks
from pdd_stream.cpdd.greedy import NO_CANDIDATES, NO_LIMIT, NO_RIVAL
from pdd_stream.cpdd.problem import Problem, Prototypes, TooManyPrototypes
from pdd_stream.kernels.selection import greedy as kernels
from pdd_stream.kernels.selection.greedy import CANDIDATE, CLOCK, Queue
from pdd_stream.runtime.parallel import slices
from pdd_stream.search.balls import PAIR_BYTES, Balls, count_live
from pdd_stream.search.index import Index
from pdd_stream.search.partitioned import Arguments, Step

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
    counted = NO_CANDIDATES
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
                partition = index.load(part)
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

    def arguments(part: int) -> Arguments:
        return coverage.pending_marks(part), counted[counted[PART] == part], size

    best, n_covered = Shortlist(NO_CANDIDATES, np.empty((0, index.plan.width))), index.size
    for _, (found, n_live) in index.sweep(_shortlist_partition, arguments, positions=True):
        best = Shortlist(*map(np.concatenate, zip(best, found, strict=True))).select_best(size)
        n_covered -= n_live
    coverage.clear_pending()
    return best, n_covered


def _shortlist_partition(
    partition: Index, marks: PendingMarks, counted: np.ndarray, size: int
) -> tuple[Shortlist, int]:
    state, part = marks.state, marks.part
    radii, gains = state.get(f"radii-{part}"), state.get(f"gains-{part}")
    assert radii is not None
    if gains is None:
        gains = np.where(radii <= marks.balls.limit, UNKNOWN_GAIN, np.int64(0))
    gains[counted["slot"]] = counted["gain"]
    state.put(f"gains-{part}", gains)

    best = NO_CANDIDATES
    for piece in slices(len(gains), 2 * size):
        min_gain = best["gain"][-1] if len(best) == size else 1
        slots = piece.start + np.flatnonzero(gains[piece] >= min_gain)
        new = np.zeros(len(slots), CANDIDATE)
        new["slot"], new["gain"], new["radius"] = slots, gains[slots], radii[slots]
        new["position"], new[PART] = partition.positions_at(slots), part
        best = np.concatenate([best, new])
        best = best[_rank(best)[:size]]
    return Shortlist(best, partition.points_at(best["slot"])), count_live(marks.apply(partition))


def _sweep_balls(
    step: Step, coverage: Coverage, shortlist: Shortlist
) -> Iterator[tuple[np.ndarray, Any]]:
    """Run `step(partition, balls, marks)` on each partition that the candidates' balls reach."""
    balls = Balls(shortlist.points, shortlist.candidates["radius"], coverage.limit)

    def arguments(part: int, which: np.ndarray) -> Arguments:
        return balls[which], coverage.pending_marks(part)

    return coverage.index.query(step, balls.centres, balls.reach, 16, arguments)


def _count_gains(coverage: Coverage, shortlist: Shortlist) -> Shortlist:
    """Replace the bounds by true gains, and return the shortlist in its new order."""
    candidates = shortlist.candidates
    candidates["gain"] = candidates["length"] = 0
    for which, (gains, lengths) in _sweep_balls(_count_partition_gains, coverage, shortlist):
        candidates["gain"][which] += gains
        candidates["length"][which] += lengths
    return shortlist.select_best(len(candidates))


def _count_partition_gains(
    partition: Index, balls: Balls, marks: PendingMarks
) -> tuple[np.ndarray, np.ndarray]:
    return balls.count(partition, marks.apply(partition))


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
    points, picked = shortlist.points[numbers].astype(plan.dtype), candidates[numbers]
    return Prototypes(points, picked["radius"], picked["position"], gains.astype(np.float64))


def _build_queue(coverage: Coverage, shortlist: Shortlist) -> Queue:
    """Gather the candidates' balls from all partitions, with their leaves numbered anew."""
    candidates = shortlist.candidates
    candidates["start"] = np.cumsum(candidates["length"]) - candidates["length"]
    next_free = candidates["start"].copy()
    leaves, words = np.empty((2, candidates["length"].sum()), np.int64)
    for which, found in _sweep_balls(_find_partition_balls, coverage, shortlist):
        lengths, part_leaves, part_words = found
        places = np.repeat(next_free[which] - np.cumsum(lengths) + lengths, lengths)
        places += np.arange(len(places))
        leaves[places], words[places] = part_leaves, part_words
        next_free[which] += lengths
    distinct, renumbered = np.unique(leaves, return_inverse=True)
    counters = np.zeros(1, CLOCK)
    counters["drawn"] = len(candidates)
    heap, picks = np.empty((2, len(candidates), 2), np.int64)
    # Balls hold uncovered rows only, so every bit in them starts live.
    live = np.full(len(distinct), -1, np.int64)
    return Queue(candidates, heap, counters, renumbered.astype(np.int32), words, live, picks, 0.0)


def _find_partition_balls(partition: Index, balls: Balls, marks: PendingMarks) -> list[np.ndarray]:
    """Return the balls' lengths, their leaves as numbered among all partitions, and their words."""
    pieces = [
        (np.diff(batch.starts), batch.leaves + np.int64(marks.part << 32), batch.words.copy())
        for batch in balls.find(partition, marks.apply(partition))
    ]
    return [np.concatenate(column) for column in zip(*pieces, strict=True)]
