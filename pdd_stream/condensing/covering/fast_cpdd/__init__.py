"""Fast CPDD. `rounds` is the paper's loop, and `driver` runs it on a store of any size.

On a large store, `shortcut` saves sweeps by a `rehearsal` of that loop on samples.
"""
