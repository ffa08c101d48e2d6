# moved
from pdd_stream.search.index import MIN_QUERIES_FOR_BOXES as LEAST_QUERIES_FOR_BOXES  # noqa
from pdd_stream.search.index import Index as IndexedPoints  # noqa
