# moved
from pdd_stream.training.blend import MIN_DEFAULT_SIZE as LEAST_SIZE  # noqa
