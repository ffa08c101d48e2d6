"""A job's output folder: its lock, what is published there, and what is thrown away."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pdd_stream.model import Model, load
from pdd_stream.nightly.outputs.state import State
from pdd_stream.runtime.disk.checksums import file_checksum
from pdd_stream.runtime.disk.files import atomic_path
from pdd_stream.runtime.disk.locks import LOCK, lock_folder
from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.messages import strict_json

SUFFIXES = {"models": ".h5", "reports": ".html", "alarms": ".csv", "runs": ".json"}
SUFFIXES["incidents"] = ".csv"
_RUN = re.compile(r"\d{6,}_\d{4}-\d\d-\d\d")


class Folder:
    """The paths under one output folder. Only the holder of its lock may change them."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.model, self.report = root / "model.h5", root / "report.html"
        self.state, self.last_run = root / "state.json", root / "last-run.json"

    def of_run(self, kind: str, run: str) -> Path:
        return self.root / kind / f"{run}{SUFFIXES[kind]}"

    def name_of(self, path: str) -> str:
        """Return the name that the state knows an input by."""
        return os.path.relpath(path, self.root)

    def path_of(self, name: str) -> str:
        return os.path.normpath(self.root / name)

    def owns(self, path: str) -> bool:
        """Say whether a wide input pattern has matched something that the job wrote."""
        found = Path(path)
        own = (self.model, self.report, self.state, self.last_run, self.root / LOCK)
        return found in own or any(found.is_relative_to(self.root / kind) for kind in SUFFIXES)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the lock, which the system frees if we are killed, or raise filelock.Timeout."""
        self.root.mkdir(parents=True, exist_ok=True)
        lock = lock_folder(self.root)
        try:
            for kind in SUFFIXES.keys() - {"incidents"}:
                (self.root / kind).mkdir(exist_ok=True)
            yield
        finally:
            lock.release()

    def new_run(self, state: State, day: str) -> str:
        """Return a name that sorts after every earlier run's, even if the state was deleted."""
        earlier = [_number(path) for kind in ("runs", "models") for path in self._kept(kind)]
        state.runs = max([state.runs, *earlier]) + 1
        return f"{state.runs:06}_{day}"

    def recover(self) -> str | None:
        """Clear up after a run that was killed, if the last one was, and return that run's name."""
        for folder in (self.root, *(self.root / kind for kind in SUFFIXES)):
            for leftover in folder.glob(".*.partial"):
                leftover.unlink()
        for path in self._kept("runs")[-1:]:
            with suppress(ValueError, TypeError, KeyError):  # a damaged record stops nothing
                record = json.loads(path.read_bytes())
                if (record["status"], record["run"]) == ("running", path.stem):
                    ending = {"status": "killed", "message": "It did not finish."}
                    self.write_record(record | ending)
                    return path.stem
        return None

    def current_model(self, state: State, warn: Callable[[str], None]) -> Model | None:
        """Load the model that the state names, and see to it that it is the one published."""
        if state.published is None:
            return None
        path = self.of_run("models", state.published.run)
        try:
            model = load(path)
        except InputError as error:
            if "upgrade pdd-stream" in str(error):
                raise
            raise InputError(
                f"The current model {path} is {'damaged' if path.exists() else 'gone'}; "
                f"restore it, for instance from {self.model}."
            ) from error
        if self.model.resolve().parent == path.parent.resolve():
            self.model.unlink()  # publishing through this link would overwrite a kept model
        if not self.model.exists() or file_checksum(self.model) != file_checksum(path):
            replace_with_copy(self.model, path)
            warn(f"{self.model} was not the job's current model, and is now a copy of {path}.")
        return model

    def write_record(self, record: dict[str, Any]) -> None:
        # `recover` goes by the second file, so it also notices a kill between the two.
        for path in (self.last_run, self.of_run("runs", record["run"])):
            with atomic_path(path) as partial:
                partial.write_text(strict_json(record, indent=1) + "\n")

    def keep_last(self, kind: str, count: int) -> None:
        for path in self._kept(kind)[:-count]:
            path.unlink()

    def _kept(self, kind: str) -> list[Path]:
        """Return the files of earlier runs, oldest first. Files that others put here are spared."""
        found = (self.root / kind).glob(f"*{SUFFIXES[kind]}")
        return sorted((path for path in found if _RUN.fullmatch(path.stem)), key=_number)


def replace_with_copy(target: Path, source: Path) -> None:
    with atomic_path(target) as partial:
        shutil.copyfile(source, partial)


def _number(path: Path) -> int:
    return int(path.name.partition("_")[0])
