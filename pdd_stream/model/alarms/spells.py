# moved
from pdd_stream.model.intervals import GroupedRows  # noqa
from pdd_stream.model.intervals import Summarise  # noqa
from pdd_stream.model.intervals import IntervalJoiner as Spells  # noqa
