# moved
from pdd_stream.search.partitions import Partition, build_partition  # noqa
from pdd_stream.search.trees import fill_upper_levels, frozen, narrowest  # noqa
