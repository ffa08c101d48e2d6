# moved
from pdd_stream.model.intervals import OrderChecker as OrderWatch  # noqa
