"""`fit`: the prototypes that detect best, from a sample and at most two more passes.

- `source` makes passes, within `limits`. The first draws the `sample`.
- `drafts` holds rows out and picks each detector's typical rows, with `selection`.
- `tails` passes over the rows outside the sample for those that the typical ones serve worst.
- `drafts` then finishes the detector, with `tuning`, and `building` puts the model together.
"""
