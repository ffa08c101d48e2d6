# moved
from pdd_stream._update import update as update  # noqa
