# moved
from pdd_stream.runtime.allocator import prompt_freeing as prompt_freeing  # noqa
from pdd_stream.runtime.allocator import return_freed_memory as return_freed_memory  # noqa
from pdd_stream.runtime.allocator import return_threads_memory as return_threads_memory  # noqa
from pdd_stream.runtime.allocator import reusing_freed_memory as reusing_freed_memory  # noqa
