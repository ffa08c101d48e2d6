"""Arrays that give up ranges of rows within a budget, wherever and however they are stored."""

# The pickles of version 0.1.0 look for these here.
from pdd_stream.tables.arrays.rows import FileArray, MemoryArray

__all__ = ["FileArray", "MemoryArray"]
