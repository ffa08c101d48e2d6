# moved
from pdd_stream.search.partitioned import ResidentPart  # noqa
