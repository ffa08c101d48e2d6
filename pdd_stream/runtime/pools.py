# moved
from pdd_stream.runtime.parallel import Call as Call  # noqa
from pdd_stream.runtime.parallel import Pool as Pool  # noqa
from pdd_stream.runtime.parallel import shared_pool as shared_pool  # noqa
