"""Angiulli's CPDD and Fast CPDD: choosing the prototypes that cover the inliers of an index.

A row's *radius* is the distance to its k-th nearest row, and the row is an *inlier* if that is at
most theta. A row x *covers* a row y at some *limit* if d(x, y) + radius(x) is at most the limit.
The rows that x covers are its *ball*, and those that no prototype covers yet are its *gain*. A
*cover* is a set of prototypes whose balls hold every inlier.

- `cover` is the entry point. It says which of the algorithms below runs when.
- `theta` chooses k and theta.
- `exact` is CPDD, the paper's Figure 1.
- `fast` is Fast CPDD, its Figure 3, which chooses among its candidates through `greedy`.
- `sampled` covers a very large index by running Fast CPDD on samples of it.
- `resizing` prunes redundant prototypes from a cover, or fills it up to a size.
- `problem` and `coverage` hold the data that all of these share.
"""
