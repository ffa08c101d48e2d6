# moved
from pdd_stream.runtime.run import Extent as Extent  # noqa
from pdd_stream.runtime.run import MAX_STRIPES as MOST_STRIPES  # noqa
from pdd_stream.runtime.run import TASKS_AT_ONCE as TASKS_AT_ONCE  # noqa
from pdd_stream.runtime.run import blocks_of as blocks_of  # noqa
from pdd_stream.runtime.run import stripes_of as stripes_of  # noqa
