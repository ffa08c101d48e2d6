# moved
from pdd_stream.results import write_coreset  # noqa
