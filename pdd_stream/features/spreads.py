# moved
from pdd_stream.model.novelty import has_spread as is_spread  # noqa
