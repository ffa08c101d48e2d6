# moved
from pdd_stream.model.preprocessing import RawFeatureReader as CellReader  # noqa
from pdd_stream.model.preprocessing import count_raw_features as cell_count  # noqa
