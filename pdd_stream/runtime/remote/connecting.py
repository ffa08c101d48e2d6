# moved
from pdd_stream.runtime.cluster import connected as connected  # noqa
