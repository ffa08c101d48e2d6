"""Keeping NumPy's linear algebra on the calling thread, so that `threads` means what it says."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController


@cache
def _control() -> tuple[threading.RLock, ThreadpoolController]:
    return threading.RLock(), ThreadpoolController()


# A forked child must not inherit a lock that another thread holds.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_control.cache_clear)


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The limit is the whole process's, so threads take turns at setting and restoring it."""
    lock, controller = _control()
    with lock, controller.limit(limits=1, user_api="blas"):
        yield
