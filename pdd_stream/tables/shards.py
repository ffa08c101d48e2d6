# moved
from pdd_stream.tables.shard import Shard  # noqa
