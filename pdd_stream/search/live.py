# moved
from pdd_stream.search.bitmaps import all_rows, count_live, is_live, live_slots, next_live, shuffle_keys  # noqa
from pdd_stream.search.bitmaps import clear_slots as strike  # noqa
