# moved
from pdd_stream.runtime.plan import MAX_PARTITION_ROWS as MOST_SLOTS  # noqa
from pdd_stream.runtime.plan import READER_PARTS, ROW_OVERHEAD, SCRATCH_PARTS, Plan  # noqa
