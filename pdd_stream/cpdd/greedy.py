"""The queue of Fast CPDD's candidates, the paper's set E, and the greedy choice among them.

Each candidate's ball is cached as a sparse bitmap while a pool of fixed size has room, and is
searched for again when it is needed and absent. What is cached never affects what is chosen.
The loops themselves are compiled, in `kernels.selection.greedy`.
"""

from collections.abc import Callable

import numpy as np

from pdd_stream.cpdd.problem import CoverOptions, Prototypes
from pdd_stream.kernels.selection import greedy as kernels
from pdd_stream.kernels.selection.bitmaps import move_pairs
from pdd_stream.kernels.selection.greedy import CANDIDATE, CLOCK, NEEDS_BALL, NO_GAIN, Queue
from pdd_stream.runtime.plan import Plan
from pdd_stream.search.searcher import PAIR_BYTES, Searcher, new_pool, spans_between

# A candidate without gain, which every useful one beats.
NO_RIVAL = np.zeros(1, CANDIDATE)
NO_LIMIT = 2**62
# Balls are first written far apart, and touching fresh memory is slow, so their span is limited.
MAX_SPAN_PAIRS = 2**20
# When the best candidate's ball is missing from the pool, this many are fetched with it.
REFETCHED_BALLS = 512
# Recounting a whole queue is cheaper than sinking its stale candidates one by one, unless it holds
# more than this many for each new one.
MAX_RECOUNTS_PER_CANDIDATE = 4


class CandidateQueue:
    """Candidates by falling gain, from which prototypes are chosen.

    Gains are counted on the *evaluation rows*: all the rows if they are in memory, and otherwise
    a sample of the uncovered ones. `counters` holds the state of the paper's iterations.
    """

    def __init__(self, limit: float, k: int, options: CoverOptions, plan: Plan) -> None:
        self.limit, self._sample_size, self.plan = limit, options.sample_size, plan
        # A gain must be above this many rows. It is rounded since (1 - 0.9) * 10 is just below 1.
        self._min_gain = round((1 - options.eta) * k, 9)
        self.counters = np.zeros(1, CLOCK)
        self.counters["wanted"] = options.sample_size
        self._candidates = np.zeros(0, CANDIDATE)
        self._end = 0
        self._chosen = [Prototypes.empty(plan)]

    def attach(
        self, searcher: Searcher, live: np.ndarray, weight: float, waiting: np.ndarray
    ) -> None:
        """Count gains on the `live` rows of a searcher, each of which stands for `weight` rows.

        The queue starts with the `waiting` candidates, whose slots must refer to that searcher.
        """
        self.searcher, self.live, self._weight = searcher, live, weight
        self._min_sampled_gain = min(self._min_gain, 1 + (self._min_gain - 1) / weight)
        leaves = searcher.partition.leaves
        self._pool = new_pool(max(2 * self.plan.scratch_bytes // PAIR_BYTES, 4 * leaves))
        self._pool_used, self._expected_length = 0, leaves
        self._candidates, self._end = waiting.copy(), len(waiting)
        self._candidates["start"] = -1
        self._heap, self._picks = np.empty((2, len(waiting), 2), np.int64)
        self.counters["drawn"] = len(waiting)
        self._covered_at_recount = self._count("covered")
        self._find_balls(np.argsort(waiting["slot"]))
        kernels.requeue(self._queue, False)

    def detach(self) -> None:
        """Free the evaluation rows and the cached balls."""
        del self.searcher, self.live, self._pool

    @property
    def n_undrawn(self) -> int:
        """How many of the offered candidates no iteration has reached yet."""
        return self._end - self._count("drawn")

    @property
    def n_skipped(self) -> int:
        """How many candidates so far were already covered when their turn came."""
        return self._count("skipped")

    @property
    def waiting(self) -> np.ndarray:
        """The drawn candidates that may still have a gain."""
        drawn = self._candidates[: self._count("drawn")]
        return drawn.compress(drawn["gain"] > 0)  # far faster than a mask, for records

    def offer(self, slots: np.ndarray, radii: np.ndarray, search_order: np.ndarray) -> int:
        """Line up evaluation rows as the next candidates, and return how many have a gain.

        They are drawn in the order of `slots`, and their balls are found in `search_order`.
        """
        if self._end + len(slots) > len(self._candidates):
            self._make_room(len(slots))
        first, self._end = self._end, self._end + len(slots)
        new = self._candidates[first : self._end]
        new["slot"], new["radius"], new["gain"] = slots, radii, 0
        new["position"] = self.searcher.partition.positions_at(slots)

        is_stale = self._count("covered") > self._covered_at_recount
        if is_stale and self._count("queued") <= MAX_RECOUNTS_PER_CANDIDATE * len(slots):
            kernels.requeue(self._queue, True)
            self._covered_at_recount = self._count("covered")
        self._find_balls(first + search_order[radii[search_order] <= self.limit])
        return int(np.count_nonzero(new["gain"]))

    def iterate(self, stop_early: bool) -> bool:
        """Run the paper's iterations on all that was offered.

        With `stop_early` they end at the first one without gain, and the result is then True.
        """
        end, size, weight = self._end, self._sample_size, float(self._weight)
        status = self._choose(lambda queue: kernels.iterate(queue, end, size, weight, stop_early))
        return status == NO_GAIN

    def drain(self, max_chosen: int = NO_LIMIT) -> None:
        """Choose from the drawn candidates until none has a gain, or `max_chosen` are chosen."""
        self._choose(lambda queue: kernels.drain(queue, NO_RIVAL, max_chosen, np.inf))

    def shrink(self) -> None:
        """Keep the queue within the budget, by choosing early if too many have a gain."""
        max_queued = self.plan.batch_rows
        if self._count("queued") > max_queued:
            numbers = self._list_uncached()
            self._find_balls(numbers[np.argsort(self._candidates["slot"][numbers])])
            kernels.requeue(self._queue, True)
        if self._count("queued") > max_queued:
            self.drain(self._count("queued") - max_queued // 2)

    def take_chosen(self) -> Prototypes:
        """Return the prototypes chosen since the last call."""
        chosen = Prototypes.concatenate(self._chosen)
        self._chosen = [Prototypes.empty(self.plan)]
        return chosen

    def _count(self, name: str) -> int:
        return int(self.counters[name][0])

    @property
    def _queue(self) -> Queue:
        arrays = (self._candidates, self._heap, self.counters, *self._pool, self.live, self._picks)
        return Queue(*arrays, float(self._min_sampled_gain))

    def _choose(self, run_kernel: Callable[[Queue], int]) -> int:
        """Run a kernel to its end, fetching the balls that it asks for, and collect its picks."""
        while (status := run_kernel(self._queue)) == NEEDS_BALL:
            self._fetch_best_balls()
        numbers, sampled_gains = self._picks[: self._count("chosen")].T
        self.counters["chosen"] = 0
        picked = self._candidates.take(numbers)
        points = self.searcher.partition.points_at(picked["slot"], f"f{self.plan.itemsize}")
        # A candidate counts itself once, and each other evaluation row by its weight.
        gains = 1 + (sampled_gains - 1.0) * self._weight
        self._chosen.append(Prototypes(points, picked["radius"], picked["position"], gains))
        return status

    def _make_room(self, n_new: int) -> None:
        waiting = self.waiting
        # As far as the budget allows, there is room for several more rounds.
        spare = max(min(4 * n_new, self.plan.batch_rows), n_new)
        capacity = len(waiting) + len(waiting) // 2 + spare
        self._candidates = np.zeros(capacity, CANDIDATE)
        self._candidates[: len(waiting)] = waiting
        self._heap, self._picks = np.empty((2, capacity, 2), np.int64)
        self.counters["drawn"] = self._end = len(waiting)
        kernels.requeue(self._queue, False)

    def _list_uncached(self) -> np.ndarray:
        drawn = self._candidates[: self._count("drawn")]
        return np.flatnonzero((drawn["gain"] > 0) & (drawn["start"] < 0))

    def _fetch_best_balls(self) -> None:
        """Cache the ball of the candidate at the top, and those likely to be needed next."""
        numbers = self._list_uncached()
        by_gain = np.argsort(-self._candidates["gain"][numbers], kind="stable")
        numbers = numbers[by_gain[:REFETCHED_BALLS]]
        top = self._heap[0, kernels.NUMBER]
        numbers = np.concatenate([[top], numbers[numbers != top]])
        lengths = self._candidates["length"][numbers]
        fits = np.cumsum(lengths) <= len(self._pool[0]) // 2
        self._write_balls(numbers[fits], lengths[fits])
        kernels.requeue(self._queue, False)

    def _find_balls(self, numbers: np.ndarray) -> None:
        """Count the gains of candidates, and cache the balls that are no longer than expected.

        It is quickest with `numbers` in the order of their slots.
        """
        span = min(len(self._pool[0]) // 2, MAX_SPAN_PAIRS)
        while len(numbers):
            count = max(span // self._expected_length, 256)
            batch, numbers = numbers[:count], numbers[count:]
            capacity = min(self._expected_length, span // len(batch))
            self._write_balls(batch, np.full(len(batch), capacity))
            longest = int(self._candidates["length"][batch].max())
            self._expected_length = min(2 * longest + 16, self.searcher.partition.leaves)

    def _write_balls(self, numbers: np.ndarray, capacities: np.ndarray) -> None:
        if self._pool_used + capacities.sum() > len(self._pool[0]):
            self._evict_balls()
        candidates = self._candidates
        starts = self._pool_used + np.concatenate([[0], np.cumsum(capacities)])
        queries = self.searcher.queries_at(candidates["slot"][numbers])
        radii = candidates["radius"][numbers]
        gains, lengths = self.searcher.write_balls(
            queries, radii, self.limit, self.live, spans_between(starts), *self._pool
        )
        gains[gains <= self._min_sampled_gain] = 0
        candidates["gain"][numbers], candidates["length"][numbers] = gains, lengths
        is_cached = (lengths <= capacities) & (gains > 0)
        self._pack_balls(numbers, starts[:-1], lengths * is_cached, self._pool_used)

    def _evict_balls(self) -> None:
        """Free at least half of the pool, keeping the balls with the greatest gains."""
        candidates = self._candidates[: self._end]
        cached = np.flatnonzero((candidates["gain"] > 0) & (candidates["start"] >= 0))
        cached = cached[np.argsort(-candidates["gain"][cached], kind="stable")]
        stays = np.cumsum(candidates["length"][cached]) <= len(self._pool[0]) // 3
        candidates["start"][cached[~stays]] = -1
        kept = cached[stays][np.argsort(candidates["start"][cached[stays]])]
        self._pack_balls(kept, candidates["start"][kept], candidates["length"][kept], 0)

    def _pack_balls(
        self, numbers: np.ndarray, starts: np.ndarray, lengths: np.ndarray, destination: int
    ) -> None:
        """Move balls end to end in the pool. One of length 0 is dropped from the cache."""
        move_pairs(*self._pool, starts, lengths, destination)
        new_starts = destination + np.cumsum(lengths) - lengths
        self._candidates["start"][numbers] = np.where(lengths, new_starts, -1)
        self._pool_used = destination + int(lengths.sum())
