# moved
from pdd_stream.search.building import SEGMENT_PREFIX as PREFIX  # noqa
