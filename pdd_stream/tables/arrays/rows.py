# moved
from pdd_stream.tables.arrays import WINDOW, FileArray, MemoryArray, Reader, RowArray  # noqa
