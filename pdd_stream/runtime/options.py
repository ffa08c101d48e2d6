# moved
from pdd_stream.runtime.defaults import METRICS as METRICS  # noqa
from pdd_stream.runtime.defaults import FIT_METRICS as FIT_METRICS  # noqa
from pdd_stream.runtime.defaults import METRIC_ALIASES as METRIC_ALIASES  # noqa
from pdd_stream.runtime.defaults import SCALES as SCALES  # noqa
from pdd_stream.runtime.defaults import HOLD_OUTS as HOLD_OUTS  # noqa
from pdd_stream.runtime.defaults import METHODS as METHODS  # noqa
from pdd_stream.runtime.defaults import DEFAULT_RATE as DEFAULT_RATE  # noqa
from pdd_stream.runtime.defaults import DEFAULT_SAMPLE_SIZE as DEFAULT_SAMPLE_SIZE  # noqa
from pdd_stream.runtime.defaults import DEFAULT_TOLERANCE as DEFAULT_TOLERANCE  # noqa
from pdd_stream.runtime.defaults import DEFAULT_MEMORY as DEFAULT_MEMORY  # noqa
