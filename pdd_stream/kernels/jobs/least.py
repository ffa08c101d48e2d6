"""The job that finds a query's anomaly score: the least d + r over the rows of a tree."""

from typing import Any, NamedTuple

import numpy as np

from pdd_stream.kernels.jit import inline
from pdd_stream.kernels.lanes import (
    LANES,
    add,
    at_most,
    first_bit,
    load,
    lowest,
    maximum,
    minimum,
    multiply_add,
    only,
    splat,
    square_root,
    store,
    subtract,
)
from pdd_stream.kernels.margins import (
    ROUNDOFF,
    SUM_ROUNDING,
    Work,
    outer_value,
    reach,
    relative_error,
)
from pdd_stream.kernels.structs import struct
from pdd_stream.kernels.traversals import traversal
from pdd_stream.kernels.tree import EUCLIDEAN, LEAF, PANELS, Tree, distance


@struct
class Least(NamedTuple):
    """Floors are radii in the tree's frame, rounded down to float32."""

    min_radius: float
    radii: np.ndarray  # (size,) float64, by slot
    floors: np.ndarray  # (leaves * LEAF,) float32
    node_floors: np.ndarray  # (nodes, LANES) float32: the least floor below each child
    scores: np.ndarray  # (queries,) float64, out
    winners: np.ndarray  # (queries,) int64, out: the earliest row that gives the score
    guesses: np.ndarray  # (LEAF,) float32
    enough: float  # a search ends at the first score that is no higher, be it the least or not


@inline
def _max_to_win(tree: Tree, probe: np.void, floors: Any) -> Any:
    """`outer_value` of the best score less each radius, sixteen at a time."""
    room = maximum(subtract(splat(probe["best"]), floors), splat(0.0))
    widened = multiply_add(room, splat(2 * relative_error(tree)), room)
    factor = room if tree.metric == EUCLIDEAN else splat(1.0)
    return multiply_add(widened, factor, splat(probe["noise"]))


@traversal.outer_values.register(Least)
def _outer_values(job: Least, tree: Tree, probe: np.void, panel: int) -> Any:
    return _max_to_win(tree, probe, load(job.floors, panel * LANES))


@traversal.shrinks.register(Least)
def _shrinks(job: Least) -> bool:
    return True


@traversal.wanted_children.register(Least)
def _wanted_children(
    job: Least, tree: Tree, work: Work, query_slot: int, node: int, near: Any
) -> int:
    return at_most(
        near, _max_to_win(tree, work.probes[query_slot], load(job.node_floors, node * LANES))
    )


@traversal.begin.register(Least)
def _begin(job: Least, tree: Tree, work: Work, query_slot: int) -> None:
    probe = work.probes[query_slot]
    probe["outer"] = probe["best"] = job.scores[probe["query"]] = np.inf
    job.winners[probe["query"]] = tree.size


@traversal.visit.register(Least)
def _visit(
    job: Least,
    tree: Tree,
    work: Work,
    query_slot: int,
    point: np.ndarray,
    leaf: int,
    sure: int,
    maybe: int,
) -> None:
    probe = work.probes[query_slot]
    query = probe["query"]
    while maybe:
        hopeful = 0
        for part in range(PANELS):
            values = load(work.values, part * LANES)
            floors = load(job.floors, leaf * LEAF + part * LANES)
            hopeful |= at_most(values, _max_to_win(tree, probe, floors)) << part * LANES
        maybe &= hopeful
        if not maybe:
            return
        # Trying the most promising row first usually rules out all the others.
        least = splat(np.inf)
        for part in range(PANELS):
            gaps = maximum(load(work.values, part * LANES), splat(0.0))
            if tree.metric == EUCLIDEAN:
                gaps = square_root(gaps)
            guesses = add(gaps, load(job.floors, leaf * LEAF + part * LANES))
            store(job.guesses, part * LANES, guesses)
            least = minimum(least, only(guesses, maybe >> part * LANES))
        least, promising = splat(lowest(least)), 0
        for part in range(PANELS):
            promising |= at_most(load(job.guesses, part * LANES), least) << part * LANES
        row = first_bit(promising & maybe)
        maybe ^= 1 << row
        slot = leaf * LEAF + row
        score, best = distance(tree, slot, point) + job.radii[slot], job.scores[query]
        if score < best or (score == best and tree.row_of[slot] < job.winners[query]):
            job.scores[query], job.winners[query] = score, tree.row_of[slot]
            if score <= job.enough:
                probe["outer"] = probe["best"] = -np.inf
                return
            probe["best"] = reach(tree, probe, score) * (1 + 4 * ROUNDOFF)
            probe["outer"] = outer_value(tree, probe, score * (1 + SUM_ROUNDING) - job.min_radius)
