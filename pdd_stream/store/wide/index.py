# moved
from pdd_stream.search.quantize import is_wide  # noqa
