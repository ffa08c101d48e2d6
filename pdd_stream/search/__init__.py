"""Exact neighbour searches, over points in memory and over tables of any size.

Every search runs on an `index.Index`, which holds points in memory, such as a model's prototypes.
A table is held as `partitioned.PartitionedIndex`: one such index if its rows fit in memory, and
otherwise a list of them, which are loaded in turn.

- `transform` turns rows into points, and `rows` reads those of a table.
- `layouts` arranges the points of an index, by way of `trees`, `quantize` and `duplicates`.
  `traversals` runs a kernel on that arrangement.
- `building` indexes a table, and `external` keeps the partitions that do not fit in memory.
- `radii` finds k-th distances among all partitions, and `balls` the rows that prototypes cover.
- `neighbours` has the public `knn` and `distance_outliers`.

Filters and layouts only save time: every distance in a result is the float64 definition's.
"""
