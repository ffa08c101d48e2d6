"""Looking the sample over: leaving out what cannot be learned, and warning of what may mislead."""

from dataclasses import replace

import numpy as np

from pdd_stream.features.cells import cell_count
from pdd_stream.features.codes import codes_of
from pdd_stream.features.encoding import MOST_LEVELS
from pdd_stream.fitting.limits import LEAST_SAMPLE_ROWS
from pdd_stream.fitting.sample import Sample
from pdd_stream.fitting.source import Passes
from pdd_stream.preparing.doubts import warn_of_counters, warn_of_fillers
from pdd_stream.preparing.requests import FitRequest
from pdd_stream.runtime.errors import InputError, listing, warn

# Text is a name or a note, not a category, if over this share of its cells differ.
UNIQUE_SHARE, FEW_VALUES = 0.5, 8
STEPS_SEEN, LEAST_ROWS, VALUES_SEEN = 96, 30, 2**17


def screened(source: Passes, sample: Sample, request: FitRequest) -> tuple[Passes, int]:
    """The source without nearly unique text, and how many coordinates a point may have.

    The sample loses the same columns, and as many rows as points of that size call for.
    """
    table, cells = source.tables[0], sample.rows.cells
    numbers, labels = cell_count(table.width, request.rolling, 0), table.recipe.categories
    levels, unique = 0, []
    for column, label in enumerate(labels):
        codes = cells[:, numbers + column]
        filled = codes[codes != codes_of([""])]
        distinct = len(np.unique(filled))
        is_name = distinct > max(UNIQUE_SHARE * len(filled), FEW_VALUES)
        if is_name and str(label) not in table.declared_categories:
            unique.append(column)
        else:
            levels += min(distinct + 1, MOST_LEVELS)
    if unique:
        without = [labels[column] for column in unique]
        if not table.width and len(without) == len(labels):
            raise InputError(
                f"There is only nearly unique text ({listing(without)}) to learn from."
            )
        warn(
            f"Text that differs in nearly every row was left out: {listing(without)}. Name such a "
            "column in index or exclude, or in categories to use it after all."
        )
        sample.without_cells([numbers + column for column in unique])
        source = replace(source, tables=tuple(one.mixed(without) for one in source.tables))

    values = sample.rows.cells[:, : table.width]
    gaps = np.isnan(values)
    if len(blank := np.flatnonzero(gaps.all(axis=0)).tolist()):
        names = listing(table.column_labels[column] for column in blank)
        warn(f"These columns are blank in every row, so any value in them will be novel: {names}.")
    if len(values) >= LEAST_ROWS and table.width:
        warn_of_counters(values[:: -(-len(values) // STEPS_SEEN)], table.column_labels)
        warn_of_fillers(values[:: values.size // VALUES_SEEN + 1], table.column_labels)
    dimensions = numbers + int(gaps.any(axis=0).sum()) + levels
    source.limits.require(min(sample.held, LEAST_SAMPLE_ROWS), dimensions)
    sample.room = min(sample.room, source.limits.sample_rows(dimensions))
    del cells, values, gaps
    sample.trim()
    return source, dimensions
