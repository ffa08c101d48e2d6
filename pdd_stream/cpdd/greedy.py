"""The queue of Fast CPDD's candidates, the paper's set E, and the greedy choice among them.

Each candidate's ball is cached as a sparse bitmap while a pool of fixed size has room, and is
searched for again when it is needed and absent. What is cached never affects what is chosen.
The loops themselves are compiled, in `kernels.selection.greedy`.
"""

from collections.abc import Callable

import numpy as np

from pdd_stream.cpdd.problem import Prototypes, RoundSettings
from pdd_stream.kernels.selection import greedy as kernels
from pdd_stream.kernels.selection.bitmaps import move_pairs
from pdd_stream.kernels.selection.greedy import CANDIDATE, CLOCK, NEEDS_BALL, NO_GAIN, Queue
from pdd_stream.search.balls import PAIR_BYTES, BallCache, Balls, Pool, spans_between
from pdd_stream.search.index import Index

NO_CANDIDATES = np.zeros(0, CANDIDATE)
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


def new_counters(settings: RoundSettings) -> np.ndarray:
    """Return the state of the paper's iterations before the first."""
    counters = np.zeros(1, CLOCK)
    counters["wanted"] = settings.options.sample_size
    return counters


class CandidateQueue:
    """Candidates by falling gain, from which prototypes are chosen.

    Args:
        rows: The *evaluation rows*, on which gains are counted: all the rows if they are in memory,
            and otherwise a sample of the uncovered ones. The candidates are among them.
        live: Those of them that are uncovered. It is updated in place.
        weight: How many rows each of them stands for.
        settings: The limit, the options and the budget.
        counters: The state of the paper's iterations. It is updated in place.
        waiting: The candidates that an earlier queue had drawn, with their slots in `rows`.
        cache: Any balls of `rows` that are known already.
    """

    def __init__(
        self,
        rows: Index,
        live: np.ndarray,
        weight: float,
        settings: RoundSettings,
        counters: np.ndarray,
        waiting: np.ndarray,
        cache: BallCache | None = None,
    ) -> None:
        self.rows, self.live, self.settings = rows, live, settings
        self._weight, self._counters, self._cache = float(weight), counters, cache
        # A gain must be above this many rows. It is rounded since (1 - 0.9) * 10 is just below 1.
        min_gain = round((1 - settings.options.eta) * settings.k, 9)
        self._min_gain = float(min(min_gain, 1 + (min_gain - 1) / weight))
        self._pool_size = max(2 * settings.plan.scratch_bytes // PAIR_BYTES, 4 * len(live))
        self._pool, self._pool_used = Pool.allocate(self._pool_size), 0
        self._expected_length, self._covered_at_recount = len(live), self._count("covered")
        self._chosen = [Prototypes.empty(settings.plan)]
        self._end = 0  # of the candidates that have been offered
        self._allocate(waiting[waiting["gain"] > 0], 0)
        self.drawn["start"] = -1
        self._find_balls(np.argsort(self.drawn["slot"]))
        kernels.requeue(self._queue, False)

    @property
    def n_undrawn(self) -> int:
        """How many of the offered candidates no iteration has reached yet."""
        return self._end - self._count("drawn")

    @property
    def n_skipped(self) -> int:
        """How many candidates so far were already covered when their turn came."""
        return self._count("skipped")

    @property
    def drawn(self) -> np.ndarray:
        """The candidates that the iterations have reached. Those chosen or dropped have no gain."""
        return self._candidates[: self._count("drawn")]

    @property
    def waiting(self) -> np.ndarray:
        """The drawn candidates that may still have a gain."""
        return self.drawn.compress(self.drawn["gain"] > 0)  # far faster than a mask, for records

    def offer(self, slots: np.ndarray, radii: np.ndarray, search_order: np.ndarray) -> int:
        """Line up evaluation rows as the next candidates, and return how many have a gain.

        They are drawn in the order of `slots`, and their balls are found in `search_order`.
        """
        if self._end + len(slots) > len(self._candidates):
            # As far as the budget allows, there is room for several more rounds.
            spare = max(min(4 * len(slots), self.settings.plan.batch_rows), len(slots))
            self._allocate(self.waiting, spare)
            kernels.requeue(self._queue, False)
        first, self._end = self._end, self._end + len(slots)
        new = self._candidates[first : self._end]
        new["slot"], new["radius"], new["gain"] = slots, radii, 0
        new["position"] = self.rows.positions_at(slots)

        is_stale = self._count("covered") > self._covered_at_recount
        if is_stale and self._count("queued") <= MAX_RECOUNTS_PER_CANDIDATE * len(slots):
            kernels.requeue(self._queue, True)
            self._covered_at_recount = self._count("covered")
        self._find_balls(first + search_order[radii[search_order] <= self.settings.limit])
        return int(np.count_nonzero(new["gain"]))

    def iterate(self) -> bool:
        """Run the paper's iterations on all that was offered.

        Without a tolerance they stop at the first one without gain, and the result is then True.
        """
        options = self.settings.options
        arguments = self._end, options.sample_size, self._weight, options.tolerance is None
        return self._choose(kernels.iterate, *arguments) == NO_GAIN

    def drain(self, max_chosen: int = NO_LIMIT) -> None:
        """Choose from the drawn candidates until none has a gain, or `max_chosen` are chosen."""
        self._choose(kernels.drain, NO_RIVAL, max_chosen, np.inf)

    def shrink(self) -> None:
        """Keep the queue within the budget, by choosing early if too many have a gain."""
        max_queued = self.settings.plan.batch_rows
        if self._count("queued") > max_queued:
            numbers = self._list_uncached()
            self._find_balls(numbers[np.argsort(self._candidates["slot"][numbers])])
            kernels.requeue(self._queue, True)
        if self._count("queued") > max_queued:
            self.drain(self._count("queued") - max_queued // 2)

    def take_chosen(self) -> Prototypes:
        """Return the prototypes chosen since the last call."""
        chosen = Prototypes.concatenate(self._chosen)
        self._chosen = [Prototypes.empty(self.settings.plan)]
        return chosen

    def _count(self, name: str) -> int:
        return int(self._counters[name][0])

    @property
    def _queue(self) -> Queue:
        candidates = self._candidates, self._heap, self._counters
        return Queue(*candidates, *self._pool, self.live, self._picks, self._min_gain)

    def _choose(self, kernel: Callable[..., int], *arguments: object) -> int:
        """Run a kernel to its end, fetching the balls that it asks for, and collect its picks."""
        while (status := kernel(self._queue, *arguments)) == NEEDS_BALL:
            self._fetch_best_balls()
        numbers, sampled_gains = self._picks[: self._count("chosen")].T
        self._counters["chosen"] = 0
        picked = self._candidates.take(numbers)
        points = self.rows.points_at(picked["slot"], self.settings.plan.dtype)
        # A candidate counts itself once, and each other evaluation row by its weight.
        gains = 1 + (sampled_gains - 1.0) * self._weight
        self._chosen.append(Prototypes(points, picked["radius"], picked["position"], gains))
        return status

    def _allocate(self, waiting: np.ndarray, spare: int) -> None:
        """Make new arrays that hold just the `waiting` candidates, and have room for more."""
        capacity = len(waiting) + len(waiting) // 2 + spare
        self._candidates = np.zeros(capacity, CANDIDATE)
        self._candidates[: len(waiting)] = waiting
        self._heap, self._picks = np.empty((2, capacity, 2), np.int64)
        self._counters["drawn"] = self._end = len(waiting)

    def _list_uncached(self) -> np.ndarray:
        return np.flatnonzero((self.drawn["gain"] > 0) & (self.drawn["start"] < 0))

    def _fetch_best_balls(self) -> None:
        """Cache the ball of the candidate at the top, and those likely to be needed next."""
        numbers = self._list_uncached()
        by_gain = np.argsort(-self._candidates["gain"][numbers], kind="stable")
        numbers = numbers[by_gain[:REFETCHED_BALLS]]
        top = self._heap[0, kernels.NUMBER]
        numbers = np.concatenate([[top], numbers[numbers != top]])
        lengths = self._candidates["length"][numbers]
        fits = np.cumsum(lengths) <= self._pool_size // 2
        self._write_balls(numbers[fits], lengths[fits])
        kernels.requeue(self._queue, False)

    def _find_balls(self, numbers: np.ndarray) -> None:
        """Count the gains of candidates, and cache the balls that are no longer than expected.

        It is quickest with `numbers` in the order of their slots.
        """
        span = min(self._pool_size // 2, MAX_SPAN_PAIRS)
        while len(numbers):
            count = max(span // self._expected_length, 256)
            batch, numbers = numbers[:count], numbers[count:]
            capacity = min(self._expected_length, span // len(batch))
            self._write_balls(batch, np.full(len(batch), capacity))
            longest = int(self._candidates["length"][batch].max())
            self._expected_length = min(2 * longest + 16, len(self.live))

    def _write_balls(self, numbers: np.ndarray, capacities: np.ndarray) -> None:
        if self._pool_used + capacities.sum() > self._pool_size:
            self._evict_balls()
        candidates = self._candidates
        starts = self._pool_used + np.concatenate([[0], np.cumsum(capacities)])
        slots, radii = candidates["slot"][numbers], candidates["radius"][numbers]
        balls = Balls(slots, radii, self.settings.limit, self._cache)
        gains, lengths = balls.write(self.rows, self.live, spans_between(starts), self._pool)
        gains[gains <= self._min_gain] = 0
        candidates["gain"][numbers], candidates["length"][numbers] = gains, lengths
        is_cached = (lengths <= capacities) & (gains > 0)
        self._pack_balls(numbers, starts[:-1], lengths * is_cached, self._pool_used)

    def _evict_balls(self) -> None:
        """Free at least half of the pool, keeping the balls with the greatest gains."""
        candidates = self._candidates[: self._end]
        cached = np.flatnonzero((candidates["gain"] > 0) & (candidates["start"] >= 0))
        cached = cached[np.argsort(-candidates["gain"][cached], kind="stable")]
        stays = np.cumsum(candidates["length"][cached]) <= self._pool_size // 3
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
