# moved
from pdd_stream.model.preprocessing import Encoding  # noqa
from pdd_stream.model.preprocessing import MAX_LEVELS as MOST_LEVELS  # noqa
