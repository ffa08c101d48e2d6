# moved
from pdd_stream.search.partitioned import PartitionState as Ledger  # noqa
from pdd_stream.search.partitioned import open_partition_state as fresh_ledger  # noqa
