# moved
from pdd_stream._condense import condense as condense  # noqa
