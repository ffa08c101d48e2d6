"""What differs between a job that condenses and one that fits. All other steps are shared."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from pdd_stream.model import Model, ScoreChunk
from pdd_stream.nightly.inputs.intake import Intake
from pdd_stream.nightly.outputs.state import Published
from pdd_stream.tables import Table


class Judge(Protocol):
    """A backtest, which is shown the scores of every night beside the column `label`."""

    label: str

    def night(
        self, model: Model, table: Table, gap: Any
    ) -> Callable[[ScoreChunk, np.ndarray], None]:
        """Return what is to be called with each chunk and its alarms."""


class Policy(Protocol):
    @property
    def intake(self) -> Intake: ...

    # Whether a bad file, or a folder that is away, keeps the night's model from being made.
    is_cautious: bool

    def prepare(self) -> list[str]:
        """Look at whatever else the job reads, and return its faults."""

    def score(self, model: Model, names: list[str], run: str, judge: Judge | None) -> None:
        """Write the alarms of some new files, and decide what is to be learned from them."""

    def health(self) -> list[str]:
        """Return what has gone wrong with the new data."""

    def has_to_learn(self, names: list[str]) -> bool:
        """Whether the current model is not what these files and the keys call for."""

    def train(self, names: list[str], current: Model | None) -> tuple[Model, list[str], Table]:
        """Return a new model, its files in order, and the table that it must verify on."""

    def published(self, model: Model, current: Model | None, run: str) -> tuple[Model, Published]:
        """Return the model to publish now that it has passed, and the state's account of it."""

    def report_options(self) -> dict[str, Any]: ...
