# moved
from pdd_stream.tables.table import TableReader as Stretch  # noqa
from pdd_stream.tables._moved import stretches_of  # noqa
