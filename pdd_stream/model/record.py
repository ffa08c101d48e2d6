# moved
from pdd_stream.model.metadata import Metadata as Record  # noqa
