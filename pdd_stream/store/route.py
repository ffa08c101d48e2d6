# moved
from pdd_stream.search.partitions import boxes_prune  # noqa
