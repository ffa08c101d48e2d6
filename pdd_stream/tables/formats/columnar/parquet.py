# moved
from pdd_stream.tables.readers.parquet import ParquetSource as Parquet  # noqa
