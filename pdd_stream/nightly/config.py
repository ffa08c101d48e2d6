"""The configuration file: one table of keys for each job, all checked before any job runs."""

import dataclasses
import difflib
import inspect
import os
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, get_type_hints

import msgspec
from msgspec import Meta

from pdd_stream.cpdd.problem import CoverOptions
from pdd_stream.model.intervals import Gap, parse_duration, parse_once_in
from pdd_stream.nightly.outputs import OutputFolder
from pdd_stream.runtime.errors import InputError, MissingFileError
from pdd_stream.runtime.files import PathLike, local_path
from pdd_stream.runtime.memory import parse_memory
from pdd_stream.runtime.parameters import DEFAULT_MEMORY, HOLD_OUTS, flag, one_of
from pdd_stream.runtime.paths import as_path
from pdd_stream.tables.api import open_table
from pdd_stream.tables.spec import ReadSpec
from pdd_stream.training.options import CondenseOptions, FitOptions, Options
from pdd_stream.training.quotas import check_sizes

Text = Annotated[str, Meta(min_length=1)]
Texts = Annotated[list[Text], Meta(min_length=1)]
Command = Annotated[list[Annotated[str, Meta(pattern=r"^[^\x00]*$")]], Meta(min_length=1)]
Count = Annotated[int, Meta(ge=1)]
Share = Annotated[float, Meta(gt=0, le=1)]
A_COUNT, A_FLAG, A_PATH = "a whole number of at least 1", "true or false", "a path in quotes"


class Job(msgspec.Struct, frozen=True, kw_only=True):
    """One job. A field whose type ends in a text is a key, and the text says what it must be.

    docs/reference/nightly.md explains the keys.
    """

    name: str
    base: Path  # the folder of the configuration, where relative paths start
    reading: dict[str, Any]  # the keys for `open_table`
    settings: dict[str, Any]  # the keys for `fit`, `condense` or `coreset`
    memory: int
    # In a backtest, the files that have arrived so far, oldest first, in place of `input`.
    arrived: tuple[str, ...] | None = None

    model: Annotated[Literal["condense", "fit", "coreset"], '"condense", "fit" or "coreset"'] = (
        "condense"
    )
    input: Annotated[Text | Texts, "text in quotes, or a list of such texts"]
    output: Annotated[Path, A_PATH]
    workdir: Annotated[Path, A_PATH]
    window: Annotated[Count | str | None, 'a count of files, or a time such as "14d"'] = None
    settle_seconds: Annotated[float, Meta(ge=0, lt=1e18), "a number of at least 0"] = 0
    min_run: Annotated[Count, A_COUNT] = 1
    learn_alarms: Annotated[bool, A_FLAG] = False
    keep: Annotated[Count, A_COUNT] = 7
    report: Annotated[bool, A_FLAG] = True
    threads: Annotated[Count | None, A_COUNT] = None
    scheduler: Annotated[Text | None, "an address in quotes"] = None
    drift_limit: Annotated[Share | None, "a number in (0, 1]"] = None
    max_updates: Annotated[int, Meta(ge=0), "a whole number of at least 0"] = 7
    feedback: Annotated[Path | None, A_PATH] = None
    gap: Annotated[int | str | None, 'a count of rows, or a time such as "30min"'] = None
    min_rows: Annotated[Count, A_COUNT] = 1
    once_in: Annotated[int | str | None, 'a count of rows, or a time such as "7d"'] = None
    notify: Annotated[Command | None, 'a command and its arguments, as in ["mail", "me"]'] = None
    notify_timeout: Annotated[float, Meta(gt=0, lt=1e6), "a number of seconds above 0"] = 30
    fail_on_incident: Annotated[bool, A_FLAG] = False

    @property
    def folder(self) -> OutputFolder:
        return OutputFolder(self.output)

    @property
    def patterns(self) -> list[str]:
        return list(map(as_path, [self.input] if isinstance(self.input, str) else self.input))

    @property
    def options(self) -> Options:
        """The settings as the job's verb reads them, with its defaults."""
        return _OPTIONS[self.model][0].of(self.settings)

    @property
    def survey_keys(self) -> dict[str, Any]:
        """The keys on which a file's entry and hashes depend. If they change, it is read again."""
        keys = {"by", "metric", "scale"} if self.model == "coreset" else set()
        return self.reading | {key: value for key, value in self.settings.items() if key in keys}

    @property
    def window_files(self) -> int | None:
        """The window, if it is a count of files."""
        return self.window if isinstance(self.window, int) else None

    @property
    def window_time(self) -> int | None:
        """The window in microseconds, if it is a time."""
        if not isinstance(self.window, str):
            return None
        return parse_duration("window", self.window).astype(int).item()

    @property
    def feedback_path(self) -> Path:
        return self.feedback or self.output / "feedback.csv"

    @property
    def resources(self) -> dict[str, Any]:
        return {"memory": self.memory, "threads": self.threads}


_OWN_KEYS = {
    key: hint
    for key, hint in get_type_hints(Job, include_extras=True).items()
    if hasattr(hint, "__metadata__")
}
# The library declares and checks the options for reading and for making a model.
_READING_KEYS = list(inspect.signature(open_table).parameters)[1:]
_OPTIONS: dict[str, tuple[Any, ...]] = {
    "condense": (CondenseOptions, CoverOptions),
    "fit": (FitOptions,),
    "coreset": (Options,),
}
_SETTINGS = {
    model: [field.name for kind in kinds for field in dataclasses.fields(kind)]
    for model, kinds in _OPTIONS.items()
} | {"coreset": ["size", "by", "metric", "scale", "seed"]}
# The keys that only some kinds of job take.
_SCORING_KEYS = ["window", "min_run", "learn_alarms"]
_MODEL_KEYS = {
    "condense": [*_SETTINGS["condense"], *_SCORING_KEYS, "drift_limit", "max_updates"],
    "fit": [*_SETTINGS["fit"], *_SCORING_KEYS, "feedback", "gap", "min_rows", "once_in"],
    "coreset": _SETTINGS["coreset"],
}
KEYS = sorted({"memory", *_OWN_KEYS, *_READING_KEYS}.union(*_MODEL_KEYS.values()))


def read_config(path: PathLike, names: Sequence[str] = ()) -> list[Job]:
    """Return the jobs in a TOML file, or those called `names`."""
    tables, jobs = _read_job_tables(path), []
    for name, keys in tables.items():
        try:
            jobs.append(_make_job(name, keys, Path(path).parent.resolve()))
        except InputError as error:
            raise InputError(f"Job {name!r} in {path}: {error}") from None
    folders = [folder for job in jobs for folder in (job.output, job.workdir)]
    for folder in folders:
        if folders.count(folder) > 1:
            raise InputError(f"{path} names the folder {folder} twice; give each use its own.")
    for name in names:
        one_of("The job", name, list(tables))
    return [job for job in jobs if job.name in names or not names]


def _read_job_tables(path: PathLike) -> dict[str, dict[str, Any]]:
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
    try:
        return msgspec.convert(tables, Annotated[dict[str, dict], Meta(min_length=1)])
    except msgspec.ValidationError:
        raise InputError(
            f"{path} names no job; start each with a heading such as [jobs.pumps]."
        ) from None


def _make_job(name: str, keys: dict[str, Any], base: Path) -> Job:
    own = {key: _convert(key, value, base) for key, value in keys.items() if key in _OWN_KEYS}
    model = own.get("model", "condense")
    _check_key_names(keys, model)
    own.setdefault("workdir", (own["output"] / "work").resolve())
    job = Job(
        name=name,
        base=base,
        reading={key: keys[key] for key in _READING_KEYS if key in keys},
        settings=_read_settings(keys, model),
        memory=parse_memory(keys.get("memory", DEFAULT_MEMORY)),
        **own,
    )
    _check_job(job)
    return job


def _convert(key: str, value: Any, base: Path) -> Any:
    """Check the value of one of the job's own keys, and make a path absolute."""

    def make_path(kind: type, text: Any) -> Path:
        return (base / os.path.expanduser(msgspec.convert(text, Text))).resolve()

    if key in ("output", "workdir", "feedback"):
        local_path(str(value), key)
    try:
        return msgspec.convert(value, _OWN_KEYS[key], dec_hook=make_path)
    except msgspec.ValidationError:
        expected = _OWN_KEYS[key].__metadata__[-1]
        raise InputError(f"{key} must be {expected}, not {value!r}.") from None


def _check_key_names(keys: dict[str, Any], model: str) -> None:
    for key in keys:
        if key not in KEYS:
            close = difflib.get_close_matches(key, KEYS, 1)
            remedy = f"did you mean {close[0]!r}?" if close else f"use only {', '.join(KEYS)}."
            raise InputError(f"the key {key!r} is unknown; {remedy}")
        models = [name for name, own in _MODEL_KEYS.items() if key in own]
        if models and model not in models:
            raise InputError(
                f'the key {key!r} is not for model = "{model}", and needs model = "{models[0]}"; '
                "remove it, or change the model."
            )
    for key in ["input", "output"] + ["size"] * (model == "coreset"):
        if key not in keys:
            raise InputError(f"the key {key!r} is missing; add it.")


def _read_settings(keys: dict[str, Any], model: str) -> dict[str, Any]:
    """Return the options that shape the model. TOML has no None, so that is spelt "none"."""
    # To the library, any other value would name separate rows to calibrate on.
    one_of("calibration", keys.get("calibration", "auto"), HOLD_OUTS)
    settings = {key: keys[key] for key in _SETTINGS[model] if key in keys}
    settings |= {key: None for key, value in settings.items() if value == "none" and key != "by"}
    for kind in _OPTIONS[model]:
        given = [field for field in dataclasses.fields(kind) if field.name in settings]
        for field in given:
            if field.type is bool:
                flag(field.name, settings[field.name])
        kind(**{field.name: settings[field.name] for field in given})  # refuses bad values
    if model == "coreset":
        size = check_sizes(settings["size"], "by" in settings, 0)
        if isinstance(size, dict) and min(size.values(), default=0) < 1:
            raise InputError("each value's size must be a count, as in { ok = 500, bad = 50 }.")
    return settings


def _check_job(job: Job) -> None:
    """Refuse the values that a type cannot rule out, and keys that do not go together."""
    if not isinstance(job.reading.get("where", {}), dict):
        raise InputError('where must be a table, such as { state = "running" }.')
    ReadSpec.from_options(**job.reading, by=job.settings.get("by"))
    Gap.parse(job.gap)
    parse_once_in(job.once_in)
    if job.settings.get("per_group") and not {"group", "channel_axis"} & set(job.reading):
        raise InputError("per_group needs the key group, which names each row's machine.")
    if isinstance(job.window, str):
        if job.window.strip().isdecimal() or not job.window_time:
            raise InputError('window must be a count without quotes, or a time such as "14d".')
        if job.model != "fit" or "index" not in job.reading:
            raise InputError('a window of time needs model = "fit" and an index of times.')
    if job.settings.get("theta") is not None and job.drift_limit is None:
        raise InputError(
            "with theta there is no calibrated rate to judge drift by; set drift_limit to the "
            "share of a file's rows that may be rejected."
        )
