# moved
from pdd_stream.runtime.parallel import one_blas_thread as one_blas_thread  # noqa
