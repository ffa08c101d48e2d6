"""What all commands share: how one is declared, what it is given, and how its result is printed."""

from __future__ import annotations

import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

import pdd_stream as ps
from pdd_stream.cli.options import READING
from pdd_stream.runtime.errors import InputError, one_line, strict_json

if TYPE_CHECKING:
    from pdd_stream.tables import ReadSpec, TableReader

DONE, CHECK_FAILED, BAD_INPUT = 0, 1, 2
# The name that stands for the standard input or output.
PIPE = "-"


class Arguments(dict[str, Any]):
    """The arguments and options that the user gave, by name. The library decides the rest."""

    def __init__(self, context: click.Context) -> None:
        for name, value in context.params.items():
            if context.get_parameter_source(name) != ParameterSource.DEFAULT:
                self[name] = value
        self._started = time.perf_counter()
        self._opened: list[str] = []

    @property
    def seconds(self) -> float:
        """The time since the command began."""
        return time.perf_counter() - self._started

    @cached_property
    def model(self) -> ps.Model:
        """The model that the argument MODEL names."""
        return ps.load(self["model"])

    def keywords(self, *options: click.Parameter) -> dict[str, Any]:
        """Return the values of those of `options` that were given."""
        return {option.name: self[option.name] for option in options if option.name in self}

    def resources(self) -> dict[str, Any]:
        """Return the keywords that say what a call may use, and whether it shows progress."""
        given = {name: self[name] for name in ("memory", "threads", "workdir") if name in self}
        return given | {"progress": "quiet" not in self}

    def open(self, paths: Sequence[str], like: ReadSpec | None = None, **more: Any) -> TableReader:
        """Open files with the reading options given. MODEL, or else `like`, supplies the rest."""
        from pdd_stream.model.fitted import as_fitted
        from pdd_stream.tables import as_table

        like = as_fitted(self.model).spec if "model" in self else like
        data = self.read_pipe(like) if PIPE in paths else list(paths)
        table = as_table(data, like=like, **more, **self.keywords(*READING))
        self._opened += table.paths
        return table

    def read_pipe(self, like: ReadSpec | None) -> Iterator[Any]:
        """Return the rows on the standard input, as a source for each batch of lines that comes."""
        from pdd_stream.tables.readers.pipes import read_pipe

        if like is None or self["inputs"] != (PIPE,):
            raise click.UsageError(f"A pipe ({PIPE}) can only be read alone, and with a MODEL.")
        return read_pipe(sys.stdin.buffer, like, **self.keywords(*READING))

    def check_output(self, name: str = "output", may_be_model: bool = False) -> str:
        """Return an output's path, or refuse now what would fail only after the work is done."""
        from pdd_stream.runtime.files import check_output

        if self[name] == PIPE:
            raise click.UsageError(f"Only the results of score can go to a pipe ({PIPE}).")
        model = [self["model"]] if "model" in self and not may_be_model else []
        target = check_output(self[name], self._opened + model)
        if not isinstance(target, Path):
            return target
        try:
            tempfile.TemporaryFile(dir=target.parent).close()
        except OSError as error:
            raise InputError(
                f"No file can be made in the folder {target.parent} ({error.strerror}); "
                "choose another output."
            ) from None
        return self[name]

    def run(self, verb: Callable[..., Any], *inputs: Any, **settings: Any) -> Any:
        """Call a verb with the resources given, on a dask cluster if one was named."""
        from pdd_stream.runtime.cluster import connected

        with connected(self.get("scheduler")) as client:
            return verb(*inputs, client=client, **settings, **self.resources())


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
            result = function(Arguments(click.get_current_context()))
            echo = partial(click.echo, err=values.get("output") == PIPE)
            if values["as_json"]:
                echo(strict_json(result.record))
            elif result.essential or not values["quiet"]:
                for line in result.lines:
                    echo(one_line(line))
            return result.status

        name, description = function.__name__, function.__doc__
        return click.Command(name, callback=run, params=list(parameters), help=description)

    return declare
