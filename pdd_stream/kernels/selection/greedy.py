"""Greedy set cover on sparse bitmaps, with the sampling rhythm of Fast CPDD.

Gains only fall, so a candidate's last known gain is an upper bound, and only the candidate at the
top of the heap is ever recounted. There is no geometry here.
"""

import math
from typing import NamedTuple

import numpy as np

from pdd_stream.kernels.jit import inline, kernel, routine
from pdd_stream.kernels.lanes import count_bits
from pdd_stream.kernels.structs import struct
from pdd_stream.kernels.tree import LEAF

CANDIDATE = np.dtype(
    [
        ("gain", np.int64),  # an upper bound; 0 once the candidate is chosen or dropped
        ("radius", np.float64),
        ("position", np.int64),
        ("slot", np.int64),  # among the evaluation rows
        ("born", np.int64),  # the iteration that drew it
        ("start", np.int64),  # of its ball in the pool; -1 if the ball is not there
        ("length", np.int64),
    ]
)
CLOCK = np.dtype(
    [
        ("queued", np.int64),  # the size of the heap
        ("drawn", np.int64),  # candidates from here on wait to be drawn
        ("chosen", np.int64),  # the length of the list of picks
        ("covered", np.int64),  # evaluation rows covered by all picks
        ("skipped", np.int64),  # candidates that were covered before their turn
        ("iteration", np.int64),
        ("wanted", np.int64),  # rows still missing from this iteration's sample
        ("best_gain", np.float64),  # the paper's count*
    ]
)
EXHAUSTED, NEEDS_BALL, NO_GAIN, PAUSED = range(4)
MERIT, NUMBER = range(2)
# The paper's a: the least share of `sample_size` that an iteration draws.
MIN_SAMPLE_SHARE = 0.1


@struct
class Queue(NamedTuple):
    candidates: np.ndarray  # CANDIDATE
    heap: np.ndarray  # (len(candidates), 2) int64: a MERIT and the NUMBER of a candidate
    clock: np.ndarray  # (1,) CLOCK
    leaves: np.ndarray  # the pool of balls
    words: np.ndarray
    live: np.ndarray  # the uncovered evaluation rows
    picks: np.ndarray  # (len(candidates), 2) int64, out: a candidate's number and its gain
    floor: float  # a gain must be above this


@inline
def _beats(a: np.void, b: np.void) -> bool:
    if a["gain"] != b["gain"]:
        return a["gain"] > b["gain"]
    if a["radius"] != b["radius"]:
        return a["radius"] < b["radius"]
    return a["position"] < b["position"]


@inline
def _entry(queue: Queue, number: int) -> tuple[int, int]:
    """A candidate as the heap holds it. Its merit orders it as `_beats` does, but has more ties."""
    candidate = queue.candidates[number]
    return (candidate["gain"] << 32) - np.float32(candidate["radius"]).view(np.int32), number


@inline
def _at(queue: Queue, place: int) -> tuple[int, int]:
    return queue.heap[np.uint64(place), MERIT], queue.heap[np.uint64(place), NUMBER]


@inline
def _put(queue: Queue, place: int, entry: tuple[int, int]) -> None:
    queue.heap[np.uint64(place), MERIT], queue.heap[np.uint64(place), NUMBER] = entry


@inline
def _above(queue: Queue, a: tuple[int, int], b: tuple[int, int]) -> bool:
    if a[MERIT] == b[MERIT]:
        return _beats(queue.candidates[a[NUMBER]], queue.candidates[b[NUMBER]])
    return a[MERIT] > b[MERIT]


@inline
def _top(queue: Queue) -> np.void:
    return queue.candidates[queue.heap[0, NUMBER]]


@routine
def _sink(queue: Queue, number: int) -> None:
    """Put a candidate in place of the top, and move it down as far as its gain says."""
    size, parent, entry = queue.clock[0]["queued"], 0, _entry(queue, number)
    while 2 * parent + 1 < size:
        child = 2 * parent + 1
        if child + 1 < size:
            child += _above(queue, _at(queue, child + 1), _at(queue, child))
        if not _above(queue, _at(queue, child), entry):
            break
        _put(queue, parent, _at(queue, child))
        parent = child
    _put(queue, parent, entry)


@inline
def _push(queue: Queue, number: int) -> None:
    place, entry = queue.clock[0]["queued"], _entry(queue, number)
    queue.clock[0]["queued"] += 1
    while place and _above(queue, entry, _at(queue, (place - 1) // 2)):
        _put(queue, place, _at(queue, (place - 1) // 2))
        place = (place - 1) // 2
    _put(queue, place, entry)


@inline
def _pop(queue: Queue) -> None:
    _top(queue)["gain"] = 0
    queue.clock[0]["queued"] -= 1
    _sink(queue, queue.heap[queue.clock[0]["queued"], NUMBER])


@routine
def _recount(queue: Queue, candidate: np.void) -> None:
    """Make a candidate's gain exact, and drop the covered part of its ball."""
    start = candidate["start"]
    leaves = queue.leaves[start : start + candidate["length"]]
    words = queue.words[start : start + candidate["length"]]
    gain = length = 0
    for pair in range(len(leaves)):
        word = words[pair] & queue.live[np.uint32(leaves[pair])]
        leaves[np.uint64(length)], words[np.uint64(length)] = leaves[pair], word
        length += word != 0
        gain += count_bits(word)
    candidate["gain"], candidate["length"] = gain, length


@routine
def _settle(queue: Queue) -> bool:
    """Bring the truly best candidate to the top, or empty the heap. False if a ball is missing."""
    while queue.clock[0]["queued"]:
        top = _top(queue)
        if top["start"] < 0:
            return False
        known = top["gain"]
        _recount(queue, top)
        if top["gain"] <= queue.floor:
            _pop(queue)
        elif top["gain"] < known:
            _sink(queue, queue.heap[0, NUMBER])
        else:
            break
    return True


@routine
def _pick(queue: Queue) -> None:
    clock, top = queue.clock[0], _top(queue)
    for pair in range(top["start"], top["start"] + top["length"]):
        queue.live[queue.leaves[pair]] &= ~queue.words[pair]
    pick = queue.picks[clock["chosen"]]
    pick[0], pick[1] = queue.heap[0, NUMBER], top["gain"]
    clock["chosen"] += 1
    clock["covered"] += top["gain"]
    _pop(queue)


@kernel
def requeue(queue: Queue, recount: bool) -> None:
    """Rebuild the heap from the drawn candidates, after recounting those with a ball if asked."""
    queue.clock[0]["queued"] = 0
    for number in range(queue.clock[0]["drawn"]):
        candidate = queue.candidates[number]
        if recount and candidate["gain"] and candidate["start"] >= 0:
            _recount(queue, candidate)
        if candidate["gain"] > queue.floor:
            _push(queue, number)
        else:
            candidate["gain"] = 0


@kernel
def drain(queue: Queue, rival: np.ndarray, max_chosen: int, max_covered: float) -> int:
    """Pick the best while it beats `rival[0]` and neither of the clock's limits is reached."""
    clock = queue.clock[0]
    while clock["chosen"] < max_chosen and clock["covered"] < max_covered:
        if not _settle(queue):
            return NEEDS_BALL
        if not clock["queued"]:
            return EXHAUSTED
        if not _beats(_top(queue), rival[0]):
            break
        _pick(queue)
    return PAUSED


@kernel
def iterate(queue: Queue, end: int, sample_size: int, weight: float, stop_early: bool) -> int:
    """Run step 2 of the paper's Figure 3 until the candidates before `end` are all drawn.

    An evaluation row stands for `weight` rows. `stop_early` stops at an iteration without gain.
    """
    clock = queue.clock[0]
    while True:
        while clock["wanted"]:
            if clock["drawn"] == end:
                return EXHAUSTED
            number = clock["drawn"]
            clock["drawn"] += 1
            candidate = queue.candidates[number]
            if not queue.live[candidate["slot"] >> 6] >> (candidate["slot"] & (LEAF - 1)) & 1:
                candidate["gain"] = 0
                clock["skipped"] += 1
                continue
            clock["wanted"] -= 1
            candidate["born"] = clock["iteration"]
            if candidate["gain"]:
                _push(queue, number)

        count = 0.0
        while count == 0:
            if not _settle(queue):
                return NEEDS_BALL
            if not clock["queued"]:
                break
            top = _top(queue)
            gain = 1 + (top["gain"] - 1) * weight
            clock["best_gain"] = max(clock["best_gain"], gain)
            if top["born"] == clock["iteration"]:
                count = gain
            _pick(queue)

        shrink = math.log(count) / math.log(clock["best_gain"]) if count > 1 else 0.0
        share = (1 - MIN_SAMPLE_SHARE) * shrink + MIN_SAMPLE_SHARE
        clock["wanted"] = max(round(share * sample_size), 1)
        clock["iteration"] += 1
        if stop_early and count == 0:
            return NO_GAIN
