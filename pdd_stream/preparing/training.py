"""What is settled before any row is indexed: which rows are held out, and the transform."""

from dataclasses import dataclass
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from pdd_stream.model.calibration import require_rows
from pdd_stream.preparing import holdout
from pdd_stream.preparing.census import Census
from pdd_stream.preparing.holdout import HeldOut
from pdd_stream.preparing.scaling import SCALES, fit_scale
from pdd_stream.runtime.errors import InputError, MissingFileError, number_in, one_of, whole_number
from pdd_stream.runtime.run import Run
from pdd_stream.store.rows import NO_ROWS, TrainingRows, settle
from pdd_stream.store.transform import METRICS, Transform
from pdd_stream.tables import Table, as_table

DEFAULT_RATE = 0.01


@dataclass(frozen=True)
class Request:
    """The options of `condense` that shape the model, beside its `Method`, checked."""

    k: int | None
    theta: float | None
    false_alarm_rate: float | None
    max_prototypes: int | None
    calibration: str  # one of holdout.KINDS, or "separate"
    metric: str
    scale: str | None

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {"metric": one_of("metric", self.metric, METRICS)}
        if self.scale is not None:
            one_of("scale", self.scale, SCALES)
        for name in ("k", "max_prototypes"):
            if getattr(self, name) is not None:
                checked[name] = whole_number(name, getattr(self, name))
        for name, interval in (("theta", "[0, inf)"), ("false_alarm_rate", "(0, 1)")):
            if getattr(self, name) is not None:
                checked[name] = number_in(name, getattr(self, name), interval)
        vars(self).update(checked)
        unset = {"false_alarm_rate": None, "max_prototypes": None, "calibration": "auto"}
        for name, default in unset.items():
            if self.theta is not None and getattr(self, name) != default:
                raise InputError(
                    f"theta and {name} cannot both be given, because theta already fixes the "
                    "model's size and threshold; leave one of them out."
                )

    @property
    def rate(self) -> float:
        return self.false_alarm_rate or DEFAULT_RATE


class Prepared(NamedTuple):
    rows: TrainingRows
    held: HeldOut
    kind: str  # how rows were picked: "random", "blocks", or "" if none were


def open_calibration(data: Any, table: Table, rate: float, run: Run) -> Table:
    """Open separate calibration rows, and refuse unfit ones before the long work starts."""
    choices = f"calibration must be {', '.join(holdout.KINDS)} or normal data"
    if data is None or isinstance(data, Number):
        raise InputError(f"{choices}, not {data!r}.")
    try:
        other = as_table(data).matched(table.feature_names, table.width)
    except MissingFileError as error:
        raise MissingFileError(f"{choices}: {error}") from None
    other = settle(other, run, "calibration rows")
    require_rows(rate, Census.of(other, run).size)
    return other


def prepare(table: Table, request: Request, seed: int, run: Run) -> Prepared:
    """Hold rows out and fit the scale, or find both in the workdir."""
    saved = run.checkpoints.load("prepared")
    if saved is None:
        saved = _prepared(table, request, seed, run)
        run.check_inputs()
        run.checkpoints.save("prepared", saved)
    held, kind = HeldOut(*(saved[name] for name in HeldOut._fields)), str(saved["kind"])
    if kind == "blocks" and request.calibration != "blocks":
        run.progress.say(
            "Neighbouring rows are much closer than random pairs, so the rows seem ordered; "
            "holding out long blocks, since single rows would understate the false alarms."
        )
    transform = Transform(request.metric, saved.get("centre"), saved.get("divisor"))
    return Prepared(TrainingRows(table, transform, held.ranges), held, kind)


def _prepared(table: Table, request: Request, seed: int, run: Run) -> dict[str, np.ndarray]:
    nothing = np.empty(0, np.int64)
    held, kind, scaling = HeldOut(nothing.reshape(0, 2), nothing, nothing), "", {}
    if request.theta is None or request.scale:
        census = Census.of(table, run)
        if not census.size:
            raise InputError(NO_ROWS)
        if request.theta is None:
            held, kind = _held_out(census, request, seed)
        if request.scale:
            centre, divisor = fit_scale(census, held.ranges, request.scale, seed)
            scaling = {"centre": centre, "divisor": divisor}
    return held._asdict() | scaling | {"kind": np.array(kind)}


def _held_out(census: Census, request: Request, seed: int) -> tuple[HeldOut, str]:
    kind, rate = request.calibration, request.rate
    if kind in ("auto", "separate"):
        kind = "blocks" if holdout.looks_ordered(census, bool(request.scale), seed) else "random"
    if request.calibration != "separate":
        sizes = holdout.set_sizes(census.size, rate, kind)
        return holdout.hold_out(census, sizes, rate, kind, seed), kind
    held = holdout.hold_out(census, (holdout.theta_rows(census.size, kind), 0), rate, kind, seed)
    # A single row can be left out of its own score and still be trained on; a block cannot.
    return held if kind == "blocks" else held._replace(ranges=held.ranges[:0]), kind
