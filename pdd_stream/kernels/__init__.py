"""The jitted code: arrays in, arrays out. Kernels release the GIL and never allocate.

`tree` defines the data layout and the one exact distance, `margins` bounds the error of the
float32 filter, and `traversal` offers leaves to a job, by walking boxes or by scanning tiles.
For wide rows `stages` does so, on the int16 codes that `coding` makes. The jobs are `nearest`,
`neighbourhood`, `ball`, `shell` and `least`. `greedy` is set cover on bitmaps.
"""
