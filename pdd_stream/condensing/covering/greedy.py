"""The queue of candidates, and the greedy choice among them.

Each candidate's ball is cached as a sparse bitmap while a pool of fixed size has room, and is
searched for again when it is needed and absent. What is cached never affects what is chosen.
"""

from collections.abc import Callable

import numpy as np

from pdd_stream.condensing.covering.prototypes import Prototypes
from pdd_stream.kernels.selection import greedy
from pdd_stream.kernels.selection.bitmaps import move_pairs
from pdd_stream.kernels.selection.greedy import CANDIDATE, CLOCK, NEEDS_BALL, NO_GAIN, Queue
from pdd_stream.search.searcher import PAIR_BYTES, Searcher, new_pool, spans_between
from pdd_stream.store.plan import Plan

NO_RIVAL = np.zeros(1, CANDIDATE)
NO_LIMIT = 2**62
# Balls are first written far apart, and touching fresh memory is slow, so this much at most.
SPREAD_PAIRS = 2**20
REFETCH = 512
# Recounting a whole queue is cheaper than sinking its stale candidates one by one, unless it holds
# more than this many for each new one.
RECOUNTED_PER_NEW = 4


class Greedy:
    """The paper's set E over some *witnesses*: the rows on which gains are counted.

    A witness stands for `weight` training rows, and a gain must be above `floor` of those.
    """

    def __init__(self, limit: float, floor: float, sample_size: int, plan: Plan) -> None:
        self.limit, self._floor, self._sample_size, self._plan = limit, floor, sample_size, plan
        self.clock = np.zeros(1, CLOCK)
        self.clock["wanted"] = sample_size
        self._candidates = np.zeros(0, CANDIDATE)
        self._end = 0
        self._picked = [Prototypes.none(plan)]

    def watch(
        self, searcher: Searcher, live: np.ndarray, weight: float, waiting: np.ndarray
    ) -> None:
        """Count gains on these witnesses from now on. `waiting` become the queued candidates."""
        self.searcher, self.live, self.weight = searcher, live, weight
        self.floor = min(self._floor, 1 + (self._floor - 1) / weight)
        leaves = searcher.partition.leaves
        self._pool = new_pool(max(2 * self._plan.scratch_bytes // PAIR_BYTES, 4 * leaves))
        self._used, self._room = 0, leaves
        self._candidates, self._end = waiting.copy(), len(waiting)
        self._heap, self._picks = np.empty((2, len(waiting), 2), np.int64)
        self.clock["drawn"] = len(waiting)
        self._candidates["start"], self._recounted_at = -1, int(self.clock["covered"][0])
        self._find_balls(np.argsort(waiting["slot"]))
        greedy.requeue(self._queue, False)

    def release(self) -> np.ndarray:
        """Let go of the witnesses, and return the waiting candidates."""
        waiting = self.waiting()
        del self.searcher, self.live, self._pool
        return waiting

    @property
    def undrawn(self) -> int:
        """How many of the rows offered no iteration has reached."""
        return self._end - int(self.clock["drawn"][0])

    def waiting(self) -> np.ndarray:
        """The drawn candidates that may still have a gain."""
        drawn = self._candidates[: self.clock["drawn"][0]]
        return drawn.compress(drawn["gain"] > 0)  # far faster than a mask, for records

    def line_up(self, slots: np.ndarray) -> None:
        """Put witnesses in line to be drawn, in order. This does all that needs no radii."""
        if self._end + len(slots) > len(self._candidates):
            self._make_room(len(slots))
        first, self._end = self._end, self._end + len(slots)
        new = self._candidates[first : self._end]
        new["slot"], new["gain"] = slots, 0
        new["position"] = self.searcher.partition.positions_at(slots)
        covered, queued = int(self.clock["covered"][0]), self.clock["queued"][0]
        if covered > self._recounted_at and queued <= RECOUNTED_PER_NEW * len(slots):
            greedy.requeue(self._queue, True)
            self._recounted_at = covered

    def offer(self, places: np.ndarray, radii: np.ndarray) -> int:
        """Give the radii of all that were last lined up. Return how many have a gain for now.

        `places` says whose each is, and the order in which to search for their balls.
        """
        first = self._end - len(places)
        self._candidates["radius"][first + places] = radii
        self._find_balls(first + places[radii <= self.limit])
        return int(np.count_nonzero(self._candidates["gain"][first : self._end]))

    def iterate(self, stop_early: bool) -> bool:
        """Run the paper's iterations on all that was offered. False if its stopping rule fired."""
        end, size, weight = self._end, self._sample_size, float(self.weight)
        return (
            self._run(lambda queue: greedy.iterate(queue, end, size, weight, stop_early)) != NO_GAIN
        )

    def drain(self, most: int = NO_LIMIT) -> None:
        """Choose from the drawn candidates until none has a gain, or `most` are chosen."""
        self._run(lambda queue: greedy.drain(queue, NO_RIVAL, most, np.inf))

    def shrink_queue(self) -> None:
        """Keep the queue within the plan, by choosing early if too many candidates have a gain."""
        most = self._plan.batch_rows
        if self.clock["queued"][0] > most:
            numbers = self._uncached()
            self._find_balls(numbers[np.argsort(self._candidates["slot"][numbers])])
            greedy.requeue(self._queue, True)
        if self.clock["queued"][0] > most:
            self.drain(int(self.clock["queued"][0]) - most // 2)

    def take_chosen(self) -> Prototypes:
        """The prototypes chosen since the last call."""
        chosen, self._picked = Prototypes.joined(self._picked), [Prototypes.none(self._plan)]
        return chosen

    @property
    def _queue(self) -> Queue:
        arrays = (self._candidates, self._heap, self.clock, *self._pool, self.live, self._picks)
        return Queue(*arrays, float(self.floor))

    def _run(self, advance: Callable[[Queue], int]) -> int:
        while (status := advance(self._queue)) == NEEDS_BALL:
            self._fetch_best()
        numbers, gains = self._picks[: self.clock["chosen"][0]].T
        self.clock["chosen"] = 0
        picked = self._candidates.take(numbers)
        points = self.searcher.partition.points_at(picked["slot"], f"f{self._plan.itemsize}")
        rows = 1 + (gains - 1.0) * self.weight
        self._picked.append(Prototypes(points, picked["radius"], picked["position"], rows))
        return status

    def _make_room(self, more: int) -> None:
        waiting = self.waiting()
        # As far as the plan allows, there is room for several more rounds.
        capacity = (
            len(waiting) + len(waiting) // 2 + max(min(4 * more, self._plan.batch_rows), more)
        )
        self._candidates = np.zeros(capacity, CANDIDATE)
        self._candidates[: len(waiting)] = waiting
        self._heap, self._picks = np.empty((2, capacity, 2), np.int64)
        self.clock["drawn"] = self._end = len(waiting)
        greedy.requeue(self._queue, False)

    def _uncached(self) -> np.ndarray:
        drawn = self._candidates[: self.clock["drawn"][0]]
        return np.flatnonzero((drawn["gain"] > 0) & (drawn["start"] < 0))

    def _fetch_best(self) -> None:
        """Bring in the ball of the candidate at the top, and those likely to be asked for next."""
        numbers = self._uncached()
        numbers = numbers[np.argsort(-self._candidates["gain"][numbers], kind="stable")[:REFETCH]]
        top = self._heap[0, greedy.NUMBER]
        numbers = np.concatenate([[top], numbers[numbers != top]])
        rooms = self._candidates["length"][numbers]
        fit = np.cumsum(rooms) <= len(self._pool[0]) // 2
        self._write_balls(numbers[fit], rooms[fit])
        greedy.requeue(self._queue, False)

    def _find_balls(self, numbers: np.ndarray) -> None:
        """Count the gains of candidates, keeping the balls that fit a guess at their length.

        It is quickest with `numbers` in the order of their slots.
        """
        spread, leaves = min(len(self._pool[0]) // 2, SPREAD_PAIRS), self.searcher.partition.leaves
        while len(numbers):
            count = max(spread // self._room, 256)
            batch, numbers = numbers[:count], numbers[count:]
            self._write_balls(batch, np.full(len(batch), min(self._room, spread // len(batch))))
            self._room = min(2 * int(self._candidates["length"][batch].max()) + 16, leaves)

    def _write_balls(self, numbers: np.ndarray, rooms: np.ndarray) -> None:
        if self._used + rooms.sum() > len(self._pool[0]):
            self._evict()
        candidates = self._candidates
        starts = self._used + np.concatenate([[0], np.cumsum(rooms)])
        queries = self.searcher.queries_at(candidates["slot"][numbers])
        radii = candidates["radius"][numbers]
        gains, lengths = self.searcher.write_balls(
            queries, radii, self.limit, self.live, spans_between(starts), *self._pool
        )
        gains[gains <= self.floor] = 0
        candidates["gain"][numbers], candidates["length"][numbers] = gains, lengths
        whole = (lengths <= rooms) & (gains > 0)
        self._place(numbers, starts[:-1], lengths * whole, self._used)

    def _evict(self) -> None:
        """Free at least half of the pool, keeping the balls with the greatest gains."""
        candidates = self._candidates[: self._end]
        cached = np.flatnonzero((candidates["gain"] > 0) & (candidates["start"] >= 0))
        cached = cached[np.argsort(-candidates["gain"][cached], kind="stable")]
        stays = np.cumsum(candidates["length"][cached]) <= len(self._pool[0]) // 3
        candidates["start"][cached[~stays]] = -1
        kept = cached[stays][np.argsort(candidates["start"][cached[stays]])]
        self._place(kept, candidates["start"][kept], candidates["length"][kept], 0)

    def _place(self, numbers: np.ndarray, starts: np.ndarray, lengths: np.ndarray, to: int) -> None:
        """Close the gaps between balls in the pool. One of length 0 is not kept."""
        move_pairs(*self._pool, starts, lengths, to)
        places = to + np.cumsum(lengths) - lengths
        self._candidates["start"][numbers] = np.where(lengths, places, -1)
        self._used = to + int(lengths.sum())
