# moved
from pdd_stream.runtime.files import LOCK as LOCK  # noqa
from pdd_stream.runtime.files import NoLocksError as NoLocksError  # noqa
from pdd_stream.runtime.files import lock_folder as lock_folder  # noqa
