# moved
from pdd_stream.runtime.workdir import Checkpoints as Checkpoints  # noqa
from pdd_stream.runtime.workdir import SUBFOLDER as SUBFOLDER  # noqa
from pdd_stream.runtime.workdir import TEMPORARY_PREFIX as TEMPORARY_PREFIX  # noqa
from pdd_stream.runtime.workdir import Workdir as Workdir  # noqa
from pdd_stream.runtime.cache import Arrays as Arrays  # noqa
from pdd_stream.runtime.cache import digest as digest  # noqa
