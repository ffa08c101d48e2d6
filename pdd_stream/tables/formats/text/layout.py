# moved
from pdd_stream.tables.readers.csv_layout import is_comment  # noqa
from pdd_stream.tables.readers.csv_layout import guess_dialect as dialect_of  # noqa
