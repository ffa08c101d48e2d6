# moved
from pdd_stream.model.storage import MODEL_FORMAT  # noqa
