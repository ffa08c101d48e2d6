"""Each column's mean and deviation over the latest rows of a group."""

import numpy as np

from pdd_stream.kernels.jit import kernel


@kernel
def roll(
    rings: np.ndarray, seen: np.ndarray, groups: np.ndarray, present: np.ndarray, cells: np.ndarray
) -> None:
    """Fill the second and third `width` columns of `cells` from the first, skipping gaps.

    The next column gets how full the window is, from 0 for one row to 1.
    `rings` (groups, window, width) and `seen` (groups,) carry each group's past from call to call.
    A row of group -1 is left alone. Every window is summed afresh from its oldest row, so neither
    chunking nor a huge value long past changes a digit. `present` (width,) is scratch.
    """
    _, window, width = rings.shape
    for row in range(len(cells)):
        group = groups[row]
        if group < 0:
            continue
        ring, means, deviations = rings[group], cells[row, width:], cells[row, 2 * width :]
        for column in range(width):
            ring[seen[group] % window, column] = cells[row, column]
            means[column] = deviations[column] = present[column] = 0.0
        cells[row, 3 * width] = min(seen[group] / (window - 1), 1.0)
        seen[group] += 1
        for past in range(max(seen[group] - window, 0), seen[group]):
            values = ring[past % window]
            for column in range(width):
                if values[column] == values[column]:
                    present[column] += 1.0
                    step = values[column] - means[column]
                    means[column] += step / present[column]
                    deviations[column] += step * (values[column] - means[column])
        for column in range(width):
            deviations[column] = np.sqrt(deviations[column] / present[column])
            if not present[column]:
                means[column] = np.nan
