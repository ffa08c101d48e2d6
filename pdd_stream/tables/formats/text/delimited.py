# moved
from pdd_stream.tables.readers.csv import CsvSource as Csv  # noqa
