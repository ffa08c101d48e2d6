# moved
from pdd_stream.runtime.parallel import Threads as Threads  # noqa
from pdd_stream.runtime.parallel import slices as slices  # noqa
