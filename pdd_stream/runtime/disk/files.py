# moved
from pdd_stream.runtime.files import PathLike as PathLike  # noqa
from pdd_stream.runtime.files import atomic_path as atomic_path  # noqa
from pdd_stream.runtime.files import check_output as check_output  # noqa
from pdd_stream.runtime.files import reserve as reserve  # noqa
