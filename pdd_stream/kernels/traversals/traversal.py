"""The ways to offer leaves to a job: walking the boxes, and scanning in tiles or in `stages`.

A job is a named tuple of arrays with its own versions of the hooks below. It steers the search
through the `outer` and `inner` values of each query_slot's probe.
"""

from typing import Any, NamedTuple

import numpy as np

from pdd_stream.kernels.jit import hook, inline, kernel
from pdd_stream.kernels.lanes import (
    LANES,
    at_most,
    below,
    claim,
    first_bit,
    load,
    lowest,
    only,
    splat,
    store,
)
from pdd_stream.kernels.margins import Work, aim
from pdd_stream.kernels.structs import struct
from pdd_stream.kernels.traversals.filters import (
    TILE,
    box_values,
    fill_tiles,
    finish_tile_row,
    leaf_values,
    tile_values,
)
from pdd_stream.kernels.tree import LEAF, PANELS, Tree, fetch, low_bits

# Threads take no fewer queries at a time, so that they seldom write to the same cache line.
SHORTEST_TURN = 8


@hook
def begin(job: Any, tree: Tree, work: Work, query_slot: int) -> None:
    """Start on the query slot's query: set `outer`, and `inner` if the job has a use for it."""


@hook
def visit(
    job: Any,
    tree: Tree,
    work: Work,
    query_slot: int,
    point: np.ndarray,
    leaf: int,
    sure: int,
    maybe: int,
) -> None:
    """Take a leaf's rows: `sure` ones are below `inner`, `maybe` ones have a value to check."""


@hook
def finish(job: Any, tree: Tree, work: Work, query_slot: int, point: np.ndarray) -> None:
    """Write the result for the query slot's query."""


@hook
def shrinks(job: Any) -> bool:
    """Whether the job lowers `outer` as it goes. If not, it may use `inner`."""
    return False


@hook
def wanted_rows(job: Any, tree: Tree, leaf: int) -> int:
    return low_bits(tree.size - leaf * LEAF)


@hook
def wanted_children(job: Any, tree: Tree, work: Work, query_slot: int, node: int, near: Any) -> int:
    return -1


@hook
def outer_values(job: Any, tree: Tree, probe: np.void, panel: int) -> Any:
    """`outer` for each row of a panel, if the job knows better than one value for all."""
    return splat(probe["outer"])


@inline
def _offer(
    job: Any, tree: Tree, work: Work, query_slot: int, point: np.ndarray, leaf: int, enclosed: bool
) -> None:
    probe, wanted = work.probes[query_slot], wanted_rows(job, tree, leaf)
    within = sure = -1 if enclosed else 0
    if not enclosed:
        for part in range(PANELS):
            values = load(work.values, part * LANES)
            within |= at_most(values, splat(probe["outer"])) << part * LANES
            if not shrinks(job):
                sure |= below(values, splat(probe["inner"])) << part * LANES
    if within & wanted:
        visit(job, tree, work, query_slot, point, leaf, sure & wanted, within & ~sure & wanted)


@struct
class Turns(NamedTuple):
    """Queries that some threads divide among them: `points`, or else the rows at `slots`.

    Each takes one part in `share` of those left. Long turns stay in the cache, and the short last
    ones end together.
    """

    points: np.ndarray  # (queries or 0, width) float64
    slots: np.ndarray  # (queries or 0,) int64
    first: int  # the job's number for the first of them
    share: int
    taken: np.ndarray  # (1,) int64, zeroed


@kernel
def walk(job: Any, tree: Tree, work: Work, turns: Turns) -> None:
    """Run `job` for queries until none is left, skipping the boxes out of reach."""
    top, path, probe = len(tree.levels) - 2, work.path, work.probes[0]
    query_slot = query = stop = np.int64(0)
    queries = len(turns.points) + len(turns.slots)
    while True:
        if query == stop:
            turn = max((queries - claim(turns.taken, 0)) // turns.share, SHORTEST_TURN)
            query = claim(turns.taken, turn)
            stop = query + turn
        if query >= queries:
            return
        point = turns.points[query] if len(turns.points) else work.own_row
        if not len(turns.points):
            fetch(tree, turns.slots[query], work.own_row)
        probe["query"] = turns.first + query
        aim(tree, point, work.queries[query_slot], probe)
        begin(job, tree, work, query_slot)
        level, entering = top, True
        path[top, 0] = 0
        while level <= top:
            index = path[level, 0]
            node = tree.levels[level] + index
            if entering:
                near, far = box_values(tree, work, query_slot, node)
                store(work.near, level * LANES, near)
                siblings = tree.levels[level] - tree.levels[level - 1]
                if level == 0:
                    siblings = len(tree.panels) // PANELS
                path[level, 1] = low_bits(min(siblings - index * LANES, LANES))
                path[level, 2] = 0 if shrinks(job) else below(far, splat(probe["inner"]))
            left = path[level, 1]
            near = load(work.near, level * LANES)
            if entering or shrinks(job):
                left &= at_most(near, splat(probe["outer"]))
                left &= wanted_children(job, tree, work, query_slot, node, near)
            entering = False
            if not left:
                level += 1
                continue
            nearest = left
            if shrinks(job):
                nearest &= at_most(near, splat(lowest(only(near, left))))
            child = first_bit(nearest)
            path[level, 1] = left ^ (1 << child)
            if level:
                level, entering = level - 1, True
                path[level, 0] = index * LANES + child
                continue
            enclosed = path[0, 2] >> child & 1 != 0
            if not enclosed:
                leaf_values(tree, work, query_slot, index * LANES + child)
            _offer(job, tree, work, query_slot, point, index * LANES + child, enclosed)
        finish(job, tree, work, query_slot, point)
        query += 1


@kernel
def scan(job: Any, tree: Tree, work: Work, points: np.ndarray, first: int) -> None:
    """Run `job` for `points`, its queries from `first` on, on every leaf, many at a time."""
    for start in range(0, len(points), len(work.probes)):
        query_slots = min(len(work.probes), len(points) - start)
        for query_slot in range(query_slots):
            work.probes[query_slot]["query"] = first + start + query_slot
            aim(tree, points[start + query_slot], work.queries[query_slot], work.probes[query_slot])
            begin(job, tree, work, query_slot)
        fill_tiles(tree, work, query_slots)
        for leaf in range(len(tree.panels) // PANELS):
            if not wanted_rows(job, tree, leaf):
                continue
            for group in range(-(-query_slots // TILE)):
                members = min(TILE, query_slots - group * TILE)
                if members > 1:
                    tile_values(tree, work, group, leaf)
                else:
                    leaf_values(tree, work, group * TILE, leaf)
                for member in range(members):
                    query_slot = group * TILE + member
                    if members == 1 or finish_tile_row(tree, work, query_slot, member):
                        _offer(
                            job,
                            tree,
                            work,
                            query_slot,
                            points[start + query_slot],
                            leaf,
                            members == 0,
                        )
        for query_slot in range(query_slots):
            finish(job, tree, work, query_slot, points[start + query_slot])
