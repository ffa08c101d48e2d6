# moved
from pdd_stream.tables.blocks import Extents  # noqa
