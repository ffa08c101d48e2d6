# moved
from pdd_stream.tables.readers.objects import _as_single_row as as_rows, _is_event as is_event, _open_events as open_events  # noqa
