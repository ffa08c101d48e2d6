# moved
from pdd_stream.runtime.parallel import Task as Task  # noqa
