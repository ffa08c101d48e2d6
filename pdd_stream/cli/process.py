"""Running a command as a well-behaved process: signals, warnings, errors and the exit status."""

import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.messages import explain_failure, one_line

DONE, CHECK_FAILED, BAD_INPUT = 0, 1, 2
# What a shell reports for SIGPIPE, which Windows lacks.
READER_GONE = 141


class Terminated(KeyboardInterrupt):
    """SIGTERM, raised so that it unwinds exactly as Ctrl-C does."""


def run(commands: click.Group, arguments: list[str]) -> int:
    """Run the command that `arguments` name, turning whatever ends it into an exit status."""
    try:
        with _sigterm_raised(), warnings.catch_warnings():
            warnings.showwarning = _show_warning
            with commands.make_context("pdd-stream", arguments) as context:
                return commands.invoke(context) or DONE
    except click.exceptions.Exit as end:
        return end.exit_code
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
    except click.UsageError as error:
        name = error.ctx.command_path if error.ctx else "pdd-stream"
        cause = error.format_message()
        _complain(f"{cause} See '{name} --help'." if cause[-1] in "?)" else _sentence(cause, name))
    except KeyboardInterrupt as interrupt:
        click.echo("Stopped.", err=True)
        return 128 + (signal.SIGTERM if isinstance(interrupt, Terminated) else signal.SIGINT)
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again when it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return READER_GONE
    except (InputError, OSError, MemoryError) as error:
        _complain(explain_failure(error))
    except Exception:
        # Python's own status for a crash is 1, which scripts would take for an alarm.
        traceback.print_exc()
    return BAD_INPUT


def _sentence(cause: str, command: str) -> str:
    return f"{cause.removesuffix('.')}; see '{command} --help'."


def _complain(message: str) -> None:
    click.echo(f"error: {one_line(message)}", err=True)


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    click.echo(f"warning: {one_line(str(message))}", err=True)


@contextmanager
def _sigterm_raised() -> Iterator[None]:
    def terminate(*details: Any) -> None:
        raise Terminated

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
