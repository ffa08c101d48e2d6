"""The float32 arithmetic: one query against a leaf or a node, and a tile against a leaf."""

from typing import Any

import numpy as np

from pdd_stream.kernels.jit import inline, routine
from pdd_stream.kernels.lanes import (
    LANES,
    absolute,
    add,
    at_most,
    broadcast,
    load,
    maximum,
    minimum,
    multiply,
    multiply_add,
    splat,
    store,
    subtract,
)
from pdd_stream.kernels.margins import Work
from pdd_stream.kernels.tree import CHEBYSHEV, EUCLIDEAN, LEAF, MANHATTAN, PANELS, Tree

# Six queries by sixteen rows take twelve of AVX2's sixteen registers, leaving room for operands.
TILE = 6
# Numba compiles a function again for each Python constant that it is given, but not for NumPy's.
_EUCLIDEAN, _MANHATTAN, _CHEBYSHEV = np.array([EUCLIDEAN, MANHATTAN, CHEBYSHEV], np.int64)
_NO, _YES = np.False_, np.True_


@inline
def _extend(metric: int, total: Any, gap: Any) -> Any:
    if metric == EUCLIDEAN:
        return multiply_add(gap, gap, total)
    if metric == MANHATTAN:
        return add(total, absolute(gap))
    return maximum(total, absolute(gap))


@inline
def _leaf(metric: int, weighted: bool, tree: Tree, work: Work, query_slot: int, leaf: int) -> None:
    panels, width = tree.panels, len(tree.origin)
    step = width * LANES
    a = b = c = d = splat(0.0)
    for column in range(width):
        query = broadcast(work.queries, query_slot * width + column)
        weight = broadcast(tree.weights, column) if weighted else splat(1.0)
        at = leaf * PANELS * step + column * LANES
        a = _extend(metric, a, multiply(subtract(query, load(panels, at)), weight))
        b = _extend(metric, b, multiply(subtract(query, load(panels, at + step)), weight))
        c = _extend(metric, c, multiply(subtract(query, load(panels, at + 2 * step)), weight))
        d = _extend(metric, d, multiply(subtract(query, load(panels, at + 3 * step)), weight))
    store(work.values, 0, a)
    store(work.values, LANES, b)
    store(work.values, 2 * LANES, c)
    store(work.values, 3 * LANES, d)


@inline
def leaf_values(tree: Tree, work: Work, query_slot: int, leaf: int) -> None:
    """Fill the first row of `work.values` by direct differences."""
    # Constant arguments give each common case a loop without branches or needless products.
    if len(tree.weights):
        _leaf(_EUCLIDEAN, _YES, tree, work, query_slot, leaf)
    elif tree.metric == EUCLIDEAN:
        _leaf(_EUCLIDEAN, _NO, tree, work, query_slot, leaf)
    else:
        _leaf(tree.metric, _NO, tree, work, query_slot, leaf)


@inline
def _box(metric: int, weighted: bool, tree: Tree, work: Work, query_slot: int, node: int) -> Any:
    width = len(tree.origin)
    near = far = zero = splat(0.0)
    for column in range(width):
        query = broadcast(work.queries, query_slot * width + column)
        weight = broadcast(tree.weights, column) if weighted else splat(1.0)
        at = (2 * node * width + column) * LANES
        before = multiply(subtract(load(tree.boxes, at), query), weight)
        after = multiply(subtract(query, load(tree.boxes, at + width * LANES)), weight)
        near = _extend(metric, near, maximum(maximum(before, after), zero))
        far = _extend(metric, far, minimum(before, after))
    return near, far


@inline
def box_values(tree: Tree, work: Work, query_slot: int, node: int) -> tuple[Any, Any]:
    """The values of the nearest and the farthest point in each child's box."""
    if len(tree.weights):
        return _box(_EUCLIDEAN, _YES, tree, work, query_slot, node)
    if tree.metric == EUCLIDEAN:
        return _box(_EUCLIDEAN, _NO, tree, work, query_slot, node)
    return _box(tree.metric, _NO, tree, work, query_slot, node)


@inline
def _step(metric: int, total: Any, query: Any, rows: Any) -> Any:
    if metric == EUCLIDEAN:
        return multiply_add(query, rows, total)  # the tile holds -2q
    return _extend(metric, total, subtract(query, rows))


@inline
def _tile(metric: int, tree: Tree, work: Work, group: int, leaf: int) -> None:
    width, tile = len(tree.origin), work.tile
    for part in range(PANELS):
        panel = leaf * PANELS + part
        start = load(tree.norms, panel * LANES) if metric == EUCLIDEAN else splat(0.0)
        a = b = c = d = e = f = start
        for column in range(width):
            rows = load(tree.panels, (panel * width + column) * LANES)
            at = (group * width + column) * TILE
            a = _step(metric, a, broadcast(tile, at), rows)
            b = _step(metric, b, broadcast(tile, at + 1), rows)
            c = _step(metric, c, broadcast(tile, at + 2), rows)
            d = _step(metric, d, broadcast(tile, at + 3), rows)
            e = _step(metric, e, broadcast(tile, at + 4), rows)
            f = _step(metric, f, broadcast(tile, at + 5), rows)
        store(work.values, part * LANES, a)
        store(work.values, part * LANES + LEAF, b)
        store(work.values, part * LANES + 2 * LEAF, c)
        store(work.values, part * LANES + 3 * LEAF, d)
        store(work.values, part * LANES + 4 * LEAF, e)
        store(work.values, part * LANES + 5 * LEAF, f)


@inline
def tile_values(tree: Tree, work: Work, group: int, leaf: int) -> None:
    """Fill `work.values` for a group of queries. Euclidean values still lack their norms."""
    if tree.metric == EUCLIDEAN:
        _tile(_EUCLIDEAN, tree, work, group, leaf)
    elif tree.metric == MANHATTAN:
        _tile(_MANHATTAN, tree, work, group, leaf)
    else:
        _tile(_CHEBYSHEV, tree, work, group, leaf)


@routine
def fill_tiles(tree: Tree, work: Work, query_slots: int) -> None:
    """Interleave the queries of each group. A short last group repeats its last query."""
    width = len(tree.origin)
    factor = -2.0 if tree.metric == EUCLIDEAN else 1.0
    for query_slot in range(-(-query_slots // TILE) * TILE):
        at = query_slot // TILE * width * TILE + query_slot % TILE
        query = work.queries[min(query_slot, query_slots - 1)]
        for column in range(width):
            work.tile[at + column * TILE] = factor * query[column]


@inline
def finish_tile_row(tree: Tree, work: Work, query_slot: int, member: int) -> bool:
    """If a member of the tile has a value within its bound, move its values to the first row."""
    probe, at = work.probes[query_slot], member * LEAF
    norm = splat(probe["norm"] if tree.metric == EUCLIDEAN else 0.0)
    a, b = load(work.values, at), load(work.values, at + LANES)
    c, d = load(work.values, at + 2 * LANES), load(work.values, at + 3 * LANES)
    if not at_most(add(minimum(minimum(a, b), minimum(c, d)), norm), splat(probe["outer"])):
        return False
    store(work.values, 0, add(a, norm))
    store(work.values, LANES, add(b, norm))
    store(work.values, 2 * LANES, add(c, norm))
    store(work.values, 3 * LANES, add(d, norm))
    return True
