"""Sending rows to the cells of a tree of splits, on their way to scratch files."""

import numpy as np

from pdd_stream.kernels.jit import kernel

# The tree is balanced. A cell is a node whose children are itself, so every row takes equal steps.
NODE = np.dtype(
    [
        ("value", np.float64),
        ("position", np.int64),
        ("column", np.int64),
        ("children", np.int64, 2),
        ("cell", np.int64),
    ]
)
TOGETHER = 64


@kernel
def route(rows: np.ndarray, positions: np.ndarray, nodes: np.ndarray, cells: np.ndarray) -> None:
    """Send each row down `nodes` to its cell. Equal values are told apart by position."""
    depth = 0
    while 1 << depth <= len(nodes) // 2:
        depth += 1
    # Rows go down a level together, so that no step has to wait for the one before it.
    for start in range(0, len(rows), TOGETHER):
        some, where = rows[start : start + TOGETHER], positions[start : start + TOGETHER]
        reached = cells[start : start + TOGETHER]
        for at in range(len(reached)):
            reached[at] = 0
        for _ in range(depth):
            for at in range(len(reached)):
                node = nodes[np.uint64(reached[at])]
                value = np.float64(some[at, np.uint64(node["column"])])
                right = value > node["value"]
                if value == node["value"]:
                    right = where[at] >= node["position"]
                reached[at] = node["children"][np.uint64(right)]
        for at in range(len(reached)):
            reached[at] = nodes[np.uint64(reached[at])]["cell"]


@kernel
def deal(
    rows: np.ndarray, positions: np.ndarray, cells: np.ndarray, starts: np.ndarray, out: np.ndarray
) -> None:
    """Write each position and row to `out`, cell after cell. `starts` advance to the cells' ends.

    `rows`, `positions` and `out` are seen as 32-bit words, one line of them for each row.
    """
    for number in range(len(cells)):
        cell = np.uint64(cells[number])
        record = out[np.uint64(starts[cell])]
        starts[cell] += 1
        record[0], record[1] = positions[number, 0], positions[number, 1]
        for word in range(rows.shape[1]):
            record[np.uint64(word + 2)] = rows[number, word]
