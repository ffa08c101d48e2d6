"""CPDD: the paper's Figure 1, the exact greedy cover in which every inlier is a candidate.

Each row keeps only its radius and an upper bound on its gain. A round takes the candidates with
the highest bounds, counts their true gains, and chooses among them for as long as the best of
them beats the best bound left outside. So the result is the paper's, whatever the memory.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from pdd_stream.condensing.covering.greedy import NO_LIMIT, NO_RIVAL
from pdd_stream.condensing.covering.marking import Coverage, Marking
from pdd_stream.condensing.covering.problem import Problem, TooManyPrototypes
from pdd_stream.condensing.covering.prototypes import Prototypes
from pdd_stream.kernels.selection import greedy
from pdd_stream.kernels.selection.greedy import CANDIDATE, CLOCK, Queue
from pdd_stream.runtime.threads import slices
from pdd_stream.search.live import count_live
from pdd_stream.search.searcher import PAIR_BYTES, Searcher
from pdd_stream.search.sweep import Visit, ball_reach, query_visits, sweep
from pdd_stream.store.ledger import Ledger

UNKNOWN_GAIN = NO_LIMIT


class Shortlist(NamedTuple):
    """Candidates, best first. `born` holds the number of each one's partition."""

    candidates: np.ndarray
    points: np.ndarray

    def best(self, count: int) -> "Shortlist":
        order = _ranking(self.candidates)[:count]
        return Shortlist(self.candidates[order], self.points[order])


def cover_exactly(
    problem: Problem, coverage: Coverage, start: Prototypes, stage: int
) -> Prototypes:
    """Return the prototypes that it started with, followed by the new ones."""
    store, run, name = problem.store, problem.store.run, problem.name(f"stage-{stage}")
    inliers = _record_radii(problem, coverage.ledger)
    goal = np.inf if problem.options.eta == 1 else round(problem.options.eta * inliers, 6)
    saved = run.checkpoints.load(name)
    chosen = Prototypes.restored(saved, "chosen") if saved else start
    coverage.add(chosen)
    size = min(max(store.size // 16, 1024), store.plan.batch_rows // 2)
    counted = np.zeros(0, CANDIDATE)
    with run.progress.phase("choosing prototypes", inliers) as reach:
        while True:
            shortlist, covered = _shortlist(coverage, counted, size + 1)
            reach(min(covered, inliers))
            if covered >= goal or not len(shortlist.candidates):
                return chosen
            rival = shortlist.candidates[size:] if len(shortlist.candidates) > size else NO_RIVAL
            shortlist = _with_true_gains(coverage, shortlist.best(size))
            new = _choose(coverage, shortlist, rival, goal - covered)
            counted, chosen = shortlist.candidates, Prototypes.joined([chosen, new])
            coverage.add(new)
            run.rounds += 1
            if len(chosen) > problem.ceiling:
                to_come = max(inliers - covered, 0) / new.gains[-1]
                raise TooManyPrototypes(problem.theta, len(chosen) + to_come)
            if len(new):
                run.save_if_due(name, partial(chosen.saved, "chosen"))


def _record_radii(problem: Problem, ledger: Ledger) -> int:
    """Steps 1 and 2: put every row's radius in the ledger, and return the number of inliers."""
    store, run, inliers, done = problem.store, problem.store.run, 0, 0
    with run.progress.phase("measuring radii", store.size) as reach:
        for number, part in enumerate(store.parts):
            name = problem.name(f"radii-{number}")
            saved = run.checkpoints.load(name)
            radii = saved["radii"] if saved else np.empty(part.size)
            if not saved:
                partition = part.load(run.threads)
                run.bytes_read += part.cost(positions=False)
                for batch in slices(part.size, store.plan.batch_rows):
                    points = partition.points_at(np.arange(batch.start, batch.stop))
                    radii[batch] = problem.radii_of(points, problem.theta)
                    reach(done + batch.stop)
                del partition
                run.save(name, {"radii": radii})
            ledger.put(f"radii-{number}", radii)
            inliers += int(np.count_nonzero(radii <= problem.theta))
            done += part.size
    run.candidates = max(run.candidates, store.size)
    return inliers


def _ranking(candidates: np.ndarray) -> np.ndarray:
    return np.lexsort((candidates["position"], candidates["radius"], -candidates["gain"]))


def _shortlist(coverage: Coverage, counted: np.ndarray, size: int) -> tuple[Shortlist, int]:
    """Record the gains last `counted`. Return the highest bounds, and the rows covered so far."""
    store = coverage.store
    visits = (
        Visit(part, (coverage.marking(part), counted[counted["born"] == part], size))
        for part in range(len(store.parts))
    )
    best, covered = Shortlist(counted[:0], np.empty((0, store.plan.width))), store.size
    for _, (found, uncovered) in sweep(store, _shortlist_part, visits, positions=True):
        best = Shortlist(*map(np.concatenate, zip(best, found, strict=True))).best(size)
        covered -= uncovered
    coverage.all_marked()
    return best, covered


def _shortlist_part(
    searcher: Searcher, marking: Marking, counted: np.ndarray, size: int
) -> tuple[Shortlist, int]:
    ledger, partition = marking.ledger, searcher.partition
    radii = ledger.get(f"radii-{marking.part}", np.float64)
    gains = ledger.get(f"gains-{marking.part}", np.int64)
    assert radii is not None
    if gains is None:
        gains = np.where(radii <= marking.limit, UNKNOWN_GAIN, np.int64(0))
    gains[counted["slot"]] = counted["gain"]
    ledger.put(f"gains-{marking.part}", gains)
    best = np.zeros(0, CANDIDATE)
    for piece in slices(len(gains), 2 * size):
        least = best["gain"][-1] if len(best) == size else 1
        slots = piece.start + np.flatnonzero(gains[piece] >= least)
        new = np.zeros(len(slots), CANDIDATE)
        new["slot"], new["gain"], new["radius"] = slots, gains[slots], radii[slots]
        new["position"], new["born"] = partition.positions_at(slots), marking.part
        best = np.concatenate([best, new])
        best = best[_ranking(best)[:size]]
    return Shortlist(best, partition.points_at(best["slot"])), count_live(marking.apply(searcher))


def _ball_visits(coverage: Coverage, shortlist: Shortlist) -> Iterator[Visit]:
    radii = shortlist.candidates["radius"]
    reach = ball_reach(radii, coverage.limit)
    for visit in query_visits(coverage.store, shortlist.points, reach, 16, lambda w: (radii[w],)):
        yield visit._replace(arguments=(*visit.arguments, coverage.marking(visit.part)))


def _with_true_gains(coverage: Coverage, shortlist: Shortlist) -> Shortlist:
    candidates = shortlist.candidates
    candidates["gain"] = candidates["length"] = 0
    for visit, (gains, lengths) in sweep(coverage.store, _gains, _ball_visits(coverage, shortlist)):
        candidates["gain"][visit.note] += gains
        candidates["length"][visit.note] += lengths
    return shortlist.best(len(candidates))


def _choose(coverage: Coverage, shortlist: Shortlist, rival: np.ndarray, rows: float) -> Prototypes:
    """Step 5, on the candidates whose balls fit in memory, until `rows` more are covered."""
    candidates, plan = shortlist.candidates, coverage.store.plan
    # Those behind the rival cannot be chosen in this round, and neither can those without room.
    ahead = int(np.argmax(_ranking(np.concatenate([candidates, rival])) == len(candidates)))
    ahead = min(ahead, int(np.count_nonzero(candidates["gain"])))
    room = plan.scratch_bytes // PAIR_BYTES
    count = min(ahead, int(np.count_nonzero(np.cumsum(candidates["length"]) <= room)))
    if count > 1:
        rival = candidates[count : count + 1].copy() if count < ahead else rival
        queue = _queue_of(coverage, Shortlist(candidates[:count], shortlist.points[:count]))
        greedy.requeue(queue, False)
        greedy.drain(queue, rival, NO_LIMIT, float(rows))
        numbers, gains = queue.picks[: queue.clock["chosen"][0]].T
    else:
        numbers = np.arange(min(ahead, 1))
        gains, candidates["gain"][numbers] = candidates["gain"][numbers], 0
    points = shortlist.points[numbers].astype(f"f{plan.itemsize}")
    picked = candidates[numbers]
    return Prototypes(points, picked["radius"], picked["position"], gains.astype(np.float64))


def _queue_of(coverage: Coverage, shortlist: Shortlist) -> Queue:
    """A queue with all the candidates' balls, their leaves numbered anew across partitions."""
    candidates, store = shortlist.candidates, coverage.store
    candidates["start"] = np.cumsum(candidates["length"]) - candidates["length"]
    filled, total = candidates["start"].copy(), candidates["length"].sum()
    leaves, words = np.empty((2, total), np.int64)
    for visit, found in sweep(store, _balls, _ball_visits(coverage, shortlist)):
        lengths, part_leaves, part_words = found
        places = np.repeat(filled[visit.note] - np.cumsum(lengths) + lengths, lengths)
        places += np.arange(len(places))
        leaves[places], words[places] = part_leaves + np.int64(visit.part << 32), part_words
        filled[visit.note] += lengths
    distinct, renumbered = np.unique(leaves, return_inverse=True)
    clock = np.zeros(1, CLOCK)
    clock["drawn"] = len(candidates)
    heap, picks = np.empty((2, len(candidates), 2), np.int64)
    # Balls hold uncovered rows only, so every bit in them starts live.
    live = np.full(len(distinct), -1, np.int64)
    return Queue(candidates, heap, clock, renumbered.astype(np.int32), words, live, picks, 0.0)


def _gains(
    searcher: Searcher, points: np.ndarray, radii: np.ndarray, marking: Marking
) -> tuple[np.ndarray, np.ndarray]:
    return searcher.gains(points, radii, marking.limit, marking.apply(searcher))


def _balls(
    searcher: Searcher, points: np.ndarray, radii: np.ndarray, marking: Marking
) -> list[np.ndarray]:
    pieces = [
        (np.diff(batch.starts), batch.leaves.copy(), batch.words.copy())
        for batch in searcher.balls(points, radii, marking.limit, marking.apply(searcher))
    ]
    return [np.concatenate(column) for column in zip(*pieces, strict=True)]
