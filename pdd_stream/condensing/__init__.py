"""Choosing prototypes: CPDD, Fast CPDD, pruning, the choice of theta, and updates.

`api` takes the user's options, and `updating` extends a model. From there:

- `choosing` picks k and theta, with `sizing` and `filling`; `diagnostics` warns of unfit data.
- `fitting` makes one cover at one theta, and `pruning` trims it.
- `cpdd` and `fast` follow Figures 1 and 3 of Angiulli's paper. `fast_run` drives the second, over
  `drawing`, `greedy`, `tolerance` and `regions`. Both keep the covered rows in `coverage`.
"""
