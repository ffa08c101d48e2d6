# moved
from pdd_stream.runtime.memory import Budget as Budget  # noqa
from pdd_stream.runtime.memory import MEGABYTE as MEGABYTE  # noqa
from pdd_stream.runtime.memory import FIXED_BYTES as FIXED_BYTES  # noqa
from pdd_stream.runtime.memory import format_size as format_size  # noqa
from pdd_stream.runtime.memory import parse_memory as parse_memory  # noqa
from pdd_stream.runtime.memory import require_memory as require_memory  # noqa
