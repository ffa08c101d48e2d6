# moved
from pdd_stream.cpdd.problem import CoverOptions as CoverOptions  # noqa
