# moved
from pdd_stream.tables.readers.excel import open_sheet  # noqa
