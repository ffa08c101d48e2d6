# moved
from pdd_stream.search.partitioned import PartitionedIndex, Visit, ball_reach  # noqa

sweep = PartitionedIndex.sweep
reaching = PartitionedIndex.points_in_reach
query_visits = PartitionedIndex.query_visits
