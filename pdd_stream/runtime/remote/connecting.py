"""Reaching a dask scheduler from its address."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from pdd_stream.runtime.errors import InputError, optional_module

CLOSING_SECONDS = 5
LOGS = ("distributed", "distributed.client")


@contextmanager
def connected(address: str | None) -> Iterator[Any]:
    """Yield a client of the scheduler at `address`, or None if there is no address."""
    if address is None:
        yield None
        return
    distributed = optional_module("distributed", "cluster", "Using a scheduler")
    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No dask scheduler answers at {address!r}; check that it is running, and give its "
            "address as tcp://HOST:PORT."
        ) from error
    # A lost scheduler is reported in one line, to which dask would add its tracebacks.
    levels = {name: logging.getLogger(name).level for name in LOGS}
    for name in LOGS:
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)
    try:
        yield client
    finally:
        with suppress(OSError):
            client.close(timeout=CLOSING_SECONDS)
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)
