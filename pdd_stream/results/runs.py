# moved
from pdd_stream.model.incidents import mark_alarms as with_alarms  # noqa
