# moved
from pdd_stream.tables.readers.feature_maps import split_positions as by_position  # noqa
