"""The jitted code: arrays in, arrays out. Kernels release the GIL and never allocate.

`tree` defines the data layout and the one exact distance, and `margins` bounds the error of the
filters. Each of the `traversals` offers leaves to any of the `jobs`; for wide rows it works on the
int16 codes that `coding` makes. `selection` chooses rows. `jit` and `structs` say how all of
this is compiled.
"""
