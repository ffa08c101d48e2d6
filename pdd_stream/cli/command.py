"""What all commands share: how one is declared, what it is given, and how its result is printed."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from pdd_stream.cli.options import READING
from pdd_stream.runtime.errors import InputError, one_line, strict_json

if TYPE_CHECKING:
    from pdd_stream.tables import ReadSpec, TableReader

DONE, CHECK_FAILED, BAD_INPUT = 0, 1, 2


class Arguments(dict[str, Any]):
    """The arguments and options of one run of a command, by name. An unset option is None."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__(values)
        self._started = time.perf_counter()

    @property
    def seconds(self) -> float:
        """The time since the command began."""
        return time.perf_counter() - self._started

    def keywords(self, *options: click.Parameter) -> dict[str, Any]:
        """Return those of `options` that the user set, so that the library decides the rest."""
        names = [str(option.name) for option in options]
        return {name: self[name] for name in names if self[name] is not None}

    def resources(self) -> dict[str, Any]:
        """Return the keywords that say what a call may use, and whether it shows progress."""
        names = ("memory", "threads", "workdir")
        given = {name: self[name] for name in names if self.get(name) is not None}
        return given | {"progress": not self["quiet"]}

    def open(self, paths: Sequence[str], like: ReadSpec | None = None, **more: Any) -> TableReader:
        """Open files with the reading options that the user gave. `like` supplies the rest."""
        from pdd_stream.tables import as_table

        return as_table(list(paths), like=like, **more, **self.keywords(*READING))


@dataclass
class Result:
    """What a command prints: `record` under --json, and otherwise `lines`.

    --quiet drops the lines, unless they are `essential`.
    """

    record: dict[str, Any]
    lines: Iterable[str]
    status: int = DONE
    essential: bool = False


def command(
    *parameters: click.Parameter,
) -> Callable[[Callable[[Arguments], Result]], click.Command]:
    """Make a command of a function that takes `Arguments` and returns a `Result`.

    The function's name is the command's, and its docstring is the help.
    """

    def declare(function: Callable[[Arguments], Result]) -> click.Command:
        def run(**values: Any) -> int:
            result = function(Arguments(values))
            if values["as_json"]:
                click.echo(strict_json(result.record))
            elif result.essential or not values["quiet"]:
                for line in result.lines:
                    click.echo(one_line(line))
            return result.status

        name, description = function.__name__, function.__doc__
        return click.Command(name, callback=run, params=list(parameters), help=description)

    return declare


def check_writable(path: str, inputs: Iterable[str]) -> None:
    """Refuse an output now that would otherwise fail only after the work is done."""
    from pdd_stream.runtime.files import check_output

    target = check_output(path, inputs)
    try:
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise InputError(
            f"No file can be made in the folder {target.parent} ({error.strerror}); "
            "choose another output."
        ) from None
