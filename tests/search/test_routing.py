"""Rows reach the scratch cell that a plain descent of the splits gives them."""

import numpy as np
import pytest

from pdd_stream.kernels import routing
from pdd_stream.search.trees import frozen


def random_splits(rng, cells):
    nodes = []

    def grow(first, count):
        node = len(nodes)
        nodes.append((np.inf, 0, 0, (node, node), first))
        if count > 1:
            children = grow(first, count // 2), grow(first + count // 2, count - count // 2)
            nodes[node] = (rng.integers(4), rng.integers(1000), rng.integers(3), children, -1)
        return node

    grow(0, cells)
    return nodes


def descend(nodes, row, position):
    value, pivot, column, children, cell = nodes[0]
    while cell < 0:
        side = int((row[column], position) >= (value, pivot))
        value, pivot, column, children, cell = nodes[children[side]]
    return cell


@pytest.mark.parametrize("cells", [1, 2, 3, 8, 9, 31, 100])
def test_rows_full_of_ties_reach_their_cells(cells):
    rng = np.random.default_rng(cells)
    nodes, rows = random_splits(rng, cells), rng.integers(0, 4, (1000, 3)).astype(np.float32)
    found = np.empty(1000, np.int64)
    routing.route(frozen(rows), np.arange(1000), frozen(np.array(nodes, routing.NODE)), found)
    assert found.tolist() == [descend(nodes, row, at) for at, row in enumerate(rows)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_dealt_rows_keep_their_positions_and_their_order_within_a_cell(dtype):
    rng = np.random.default_rng(0)
    rows, cells = rng.normal(size=(500, 3)).astype(dtype), rng.choice([0, 1, 4], 500)
    positions = 2**40 + np.arange(500)
    records = np.empty(500, [("position", np.int64), ("point", dtype, (3,))])
    starts = np.array([np.sum(cells < cell) for cell in range(5)])
    given, where, out = (a.view(np.uint32).reshape(500, -1) for a in (rows, positions, records))
    routing.deal(frozen(given), where, cells, starts, out)
    order = np.argsort(cells, kind="stable")
    assert np.array_equal(records["position"], positions[order])
    assert np.array_equal(records["point"], rows[order])
    assert starts.tolist() == [np.sum(cells <= cell) for cell in range(5)]
