# moved
from pdd_stream.tables.values import find_parse_error as doubt_about  # noqa
from pdd_stream.tables.values import MISSING, is_missing, is_number, is_word  # noqa
