# moved
from pdd_stream.runtime.parallel import available_cores as available_cores  # noqa
