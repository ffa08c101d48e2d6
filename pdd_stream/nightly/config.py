"""The configuration file: one table of keys for each job, all checked before any job runs."""

import difflib
import inspect
import os
import tomllib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pdd_stream.condensing.covering.problem import CoverOptions
from pdd_stream.model.alarms.gaps import Gap, parse_duration
from pdd_stream.preparing.requests import FitRequest, Request
from pdd_stream.runtime.budget import parse_memory
from pdd_stream.runtime.disk.files import PathLike
from pdd_stream.runtime.errors import (
    InputError,
    MissingFileError,
    flag,
    number_in,
    one_of,
    whole_number,
)
from pdd_stream.runtime.options import DEFAULT_MEMORY, HOLD_OUTS
from pdd_stream.tables import open_table
from pdd_stream.tables.options import parse_options


@dataclass(frozen=True, kw_only=True)
class Job:
    """One job. docs/tasks/nightly.md explains its keys."""

    name: str
    base: Path  # the folder of the configuration, where relative patterns start
    input: list[str]
    output: Path
    workdir: Path
    reading: dict[str, Any]  # for open_table
    settings: dict[str, Any]  # for fit or condense
    model: str = "condense"
    # The window is so many files, or else a span of so many microseconds, or else everything.
    window: int | None = None
    span: int | None = None
    feedback: Path | None = None
    gap: int | str | None = None
    min_rows: int = 1
    settle_seconds: float = 0
    min_run: int = 1
    drift_limit: float | None = None
    learn_alarms: bool = False
    max_updates: int = 7
    keep: int = 7
    report: bool = True
    memory: int = parse_memory(DEFAULT_MEMORY)
    threads: int | None = None
    scheduler: str | None = None
    # In a backtest, the files that have arrived so far, oldest first, in place of `input`.
    arrived: tuple[str, ...] | None = None

    @property
    def feedback_path(self) -> Path:
        return self.feedback or self.output / "feedback.csv"

    @property
    def resources(self) -> dict[str, Any]:
        return {"memory": self.memory, "threads": self.threads}


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise InputError(f"{name} must be text in quotes, not {value!r}.")
    return value


def _texts(name: str, value: Any) -> list[str]:
    return [_text(name, one) for one in (value if value and isinstance(value, list) else [value])]


def _window(name: str, value: Any) -> int | str:
    if not isinstance(value, str):
        return whole_number(name, value)
    if value.strip().isdecimal() or not parse_duration(name, value):
        raise InputError(f'{name} must be a count without quotes, or a time such as "14d".')
    return value


def _gap(name: str, value: Any) -> Any:
    Gap.of(value)
    return value


Check = Callable[[str, Any], Any]

# The library declares and checks how to read and how to make a model. A job passes those on.
_READING = list(inspect.signature(open_table).parameters)[1:]
_OWN: dict[str, Check] = {
    "model": partial(one_of, choices=("condense", "fit")),
    "input": _texts,
    "output": _text,
    "workdir": _text,
    "window": _window,
    "settle_seconds": partial(number_in, interval="[0, inf)"),
    "min_run": whole_number,
    "learn_alarms": flag,
    "keep": whole_number,
    "report": flag,
    "memory": lambda name, value: parse_memory(value),
    "threads": whole_number,
    "scheduler": _text,
}


class _Kind(NamedTuple):
    """A value of `model`: the classes that hold its options, and the keys that only it has."""

    requests: tuple[type, ...]
    own: dict[str, Check]

    @property
    def defaults(self) -> dict[str, Any]:
        return {one.name: one.default for request in self.requests for one in fields(request)}


_KINDS = {
    "condense": _Kind(
        (Request, CoverOptions),
        {
            "drift_limit": partial(number_in, interval="(0, 1]"),
            "max_updates": partial(whole_number, least=0),
        },
    ),
    "fit": _Kind((FitRequest,), {"feedback": _text, "gap": _gap, "min_rows": whole_number}),
}
KEYS = [*_OWN, *_READING, *{key: 0 for one in _KINDS.values() for key in one.defaults | one.own}]


def read_config(path: PathLike, names: Sequence[str] = ()) -> list[Job]:
    """Return the jobs in a TOML file, or those called `names`."""
    try:
        document = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise MissingFileError(
            f"The configuration {path} does not exist; check the path."
        ) from None
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}; correct it.") from None
    tables = document.pop("jobs", None)
    if document:
        raise InputError(
            f"{path} has the unknown key {next(iter(document))!r}; "
            "put every key under a heading such as [jobs.pumps]."
        )
    if not (isinstance(tables, dict) and tables) or not all(
        isinstance(keys, dict) for keys in tables.values()
    ):
        raise InputError(f"{path} names no job; start each with a heading such as [jobs.pumps].")
    jobs = []
    for name, keys in tables.items():
        try:
            jobs.append(_job(name, keys, Path(path).parent.resolve()))
        except InputError as error:
            raise InputError(f"Job {name!r} in {path}: {error}") from None
    folders = [folder for job in jobs for folder in (job.output, job.workdir)]
    if shared := next((folder for folder in folders if folders.count(folder) > 1), None):
        raise InputError(f"{path} names the folder {shared} twice; give each use its own folder.")
    for name in names:
        one_of("The job", name, list(tables))
    return [job for job in jobs if job.name in names or not names]


def _job(name: str, keys: dict[str, Any], base: Path) -> Job:
    _refuse_unknown(keys, KEYS)
    model = _OWN["model"]("model", keys.get("model", "condense"))
    kind = _KINDS[model]
    for key in keys:
        if key not in (*_OWN, *_READING, *kind.defaults, *kind.own):
            wants = 'is not for model = "fit"' if model == "fit" else 'needs model = "fit"'
            raise InputError(f"the key {key!r} {wants}; remove it, or change the model.")
    for key in ("input", "output"):
        if key not in keys:
            raise InputError(f"the key {key!r} is missing; add it.")
    own = {key: check(key, keys[key]) for key, check in (_OWN | kind.own).items() if key in keys}
    settings = _settings(kind, keys)
    reading = {key: keys[key] for key in _READING if key in keys}
    if not isinstance(reading.get("where", {}), dict):
        raise InputError('where must be a table, such as { state = "running" }.')
    parse_options(**reading)
    if settings.get("per_group") and not {"group", "channel_axis"} & set(reading):
        raise InputError("per_group needs the key group, which names each row's machine.")
    if isinstance(own.get("window"), str):
        if model != "fit" or "index" not in reading:
            raise InputError('a window of time needs model = "fit" and an index of times.')
        own["span"] = parse_duration("window", own.pop("window")).astype(int).item()
    if "feedback" in own:
        own["feedback"] = base / os.path.expanduser(own["feedback"])
    if settings.get("theta") is not None and "drift_limit" not in own:
        raise InputError(
            "with theta there is no calibrated rate to judge drift by; set drift_limit to the "
            "share of a file's rows that may be rejected."
        )
    own["output"] = (base / os.path.expanduser(own["output"])).resolve()
    own["workdir"] = (
        base / os.path.expanduser(own.get("workdir", own["output"] / "work"))
    ).resolve()
    return Job(name=name, base=base, reading=reading, settings=settings, **own)


def _settings(kind: _Kind, keys: dict[str, Any]) -> dict[str, Any]:
    """The options for the model. TOML has no None, so that is spelt "none"."""
    given = {}
    for key, default in kind.defaults.items():
        if key in keys:
            value = None if keys[key] == "none" else keys[key]
            given[key] = flag(key, value) if isinstance(default, bool) else value
    # To the library, anything else would be separate rows to calibrate on.
    one_of("calibration", given.get("calibration", "auto"), HOLD_OUTS)
    for request in kind.requests:
        request(**{one.name: given[one.name] for one in fields(request) if one.name in given})
    return given


def _refuse_unknown(keys: Collection[str], known: list[str]) -> None:
    for key in keys:
        if key not in known:
            close = difflib.get_close_matches(key, known, 1)
            remedy = f"did you mean {close[0]!r}?" if close else f"use only {', '.join(known)}."
            raise InputError(f"the key {key!r} is unknown; {remedy}")
