# moved
from pdd_stream.model.explanation import explain_rows  # noqa
