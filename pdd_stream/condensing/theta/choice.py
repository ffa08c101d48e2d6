# moved
from pdd_stream.cpdd.theta import default_k as default_k  # noqa
