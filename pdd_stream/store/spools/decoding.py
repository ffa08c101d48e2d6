# moved
from pdd_stream.tables.cache import scan_on_workers as scan_stretches  # noqa
from pdd_stream.tables.cache import workers_can_decode as workers_decode  # noqa
