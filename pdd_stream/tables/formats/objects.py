# moved
from pdd_stream.tables.readers.objects import compute_partitions as chunks_of, open_object  # noqa
