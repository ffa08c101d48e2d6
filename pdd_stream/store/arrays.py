# moved
from pdd_stream.search.trees import aligned_empty, frozen  # noqa
