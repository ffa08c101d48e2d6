# moved
from pdd_stream.runtime.parallel import PYTHON_PARSER as PYTHON_PARSER  # noqa
