"""The `pdd-stream` command: options in, one library call, text out.

This file runs a command as a process, with its signals, warnings, errors and exit status. The
commands are in `reducing`, `building`, `scoring` and `jobs`. They import the library inside their
bodies, so that `--help` loads no NumPy, h5py or Numba.
"""

import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from pdd_stream import __version__
from pdd_stream.cli.building import compile, condense, demo, fit, update
from pdd_stream.cli.command import BAD_INPUT, DONE
from pdd_stream.cli.jobs import backtest, nightly
from pdd_stream.cli.reducing import coreset, deduplicate, export
from pdd_stream.cli.scoring import evaluate, info, report, score, verify
from pdd_stream.runtime.errors import InputError, explain_failure, hide_credentials, one_line

# What a shell reports for SIGPIPE, which Windows lacks.
READER_GONE = 141


@click.group(
    commands=[
        *(coreset, deduplicate, export, fit, condense, update, demo, compile),
        *(score, evaluate, verify, report, info, nightly, backtest),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Exit status: 0 done, 1 a check failed, 2 bad input or usage.",
)
@click.version_option(__version__, prog_name="pdd-stream")
def commands() -> None:
    """Make a table smaller, or learn its normal rows and find the novel rows in other tables.

    Tables may be larger than memory. An INPUT is a file, a folder of Parquet files or a glob in
    quotes, and several form one table. An input, a model or an output may be a URL, such as
    s3://bucket/rows.parquet. An output appears whole or not at all.

    A model remembers how its table was read, so the commands that take a MODEL need the reading
    options only where the new files differ.
    """


class Terminated(KeyboardInterrupt):
    """SIGTERM, raised so that it unwinds exactly as Ctrl-C does."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and turn whatever ends it into an exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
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
        cause = hide_credentials(error.format_message())
        sentence = f"{cause} See" if cause[-1] in "?)" else f"{cause.removesuffix('.')}; see"
        _show_error(f"{sentence} '{name} --help'.")
    except KeyboardInterrupt as interrupt:
        click.echo("Stopped.", err=True)
        return 128 + (signal.SIGTERM if isinstance(interrupt, Terminated) else signal.SIGINT)
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again when it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return READER_GONE
    except (InputError, OSError, MemoryError) as error:
        _show_error(explain_failure(error))
    except Exception:
        # Python's own status for a crash is 1, which scripts would take for an alarm.
        click.echo(hide_credentials(traceback.format_exc()), err=True, nl=False)
    return BAD_INPUT


def _show_error(message: str) -> None:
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
