# moved
from pdd_stream.tables.cache import copy_table as spool  # noqa
from pdd_stream.tables.cache import _copy_on_workers as spool_on_workers  # noqa
