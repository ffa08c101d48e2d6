# moved
from pdd_stream.tables.readers.lazy_arrays import is_a  # noqa
