"""Exact neighbour searches, over points in memory and over tables of any size.

Other packages mostly need these:

- `index.Index` holds points in memory, such as a model's prototypes.
- `partitioned.PartitionedIndex` holds the training rows of a run, in memory or on disk.
  `building` makes one, `radii` finds k-th distances in it, and `sampling` draws rows from it.
- `neighbours` has the public `knn` and `distance_outliers`.

Both kinds of index search through the same steps. A `transform` turns `rows` into points. Those
are laid out as `partitions`, by way of `trees`, `quantize` and `duplicates`, and `external` keeps
partitions that do not fit in memory. A `searcher` then picks one of the `traversals` for a kernel.

Filters and layouts only save time: every distance in a result is the float64 definition's.
"""
