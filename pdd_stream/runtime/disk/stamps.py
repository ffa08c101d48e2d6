# moved
from pdd_stream.runtime.files import FileStat as Stamp  # noqa
from pdd_stream.runtime.files import changed_error as changed  # noqa
