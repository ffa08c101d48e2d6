# moved
from pdd_stream.search.neighbours import TRIANGLE_SAFETY as SAFETY  # noqa
from pdd_stream.search.neighbours import TRIANGLE_UNDERFLOW as UNDERFLOW  # noqa
from pdd_stream.search.neighbours import distance_outliers  # noqa
