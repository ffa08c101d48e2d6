# moved
from pdd_stream.tables.values import finite_rows  # noqa
