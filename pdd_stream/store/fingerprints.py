# moved
from pdd_stream.tables.cache import fingerprint as fingerprint  # noqa
