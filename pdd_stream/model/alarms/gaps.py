# moved
from pdd_stream.model.intervals import Gap  # noqa
from pdd_stream.model.intervals import GapOption  # noqa
from pdd_stream.model.intervals import NO_TIME  # noqa
from pdd_stream.model.intervals import has_times  # noqa
from pdd_stream.model.intervals import parse_duration  # noqa
from pdd_stream.model.intervals import to_microseconds as microseconds  # noqa
