# moved
from pdd_stream.search.building import build_index as open_store  # noqa
from pdd_stream.search.partitioned import PartitionedIndex as Store  # noqa
