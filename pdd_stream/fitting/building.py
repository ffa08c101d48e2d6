"""From tables to a model: the passes of `fit` in their order."""

from dataclasses import asdict, replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from pdd_stream import __version__
from pdd_stream.fitting import selection
from pdd_stream.fitting.drafts import Maker
from pdd_stream.fitting.lessons import Lesson, lesson, with_novelty
from pdd_stream.fitting.limits import Limits
from pdd_stream.fitting.sample import EVERY_ROW, Rows, Sample, draw
from pdd_stream.fitting.screening import screened
from pdd_stream.fitting.source import Passes
from pdd_stream.fitting.streaming import Stream
from pdd_stream.fitting.tails import HeldScores, Tail, Tails
from pdd_stream.model import Calibration, Model
from pdd_stream.model.calibrating import BYTES_PER_SCORE, by_group
from pdd_stream.model.calibration import most_rows, rows_needed
from pdd_stream.model.detector import Detector
from pdd_stream.model.record import Record
from pdd_stream.preparing import holdout
from pdd_stream.preparing.ordering import say_ordered
from pdd_stream.preparing.requests import FitRequest
from pdd_stream.runtime.disk.workdir import Arrays
from pdd_stream.runtime.errors import InputError, warn
from pdd_stream.runtime.run import Run
from pdd_stream.runtime.sampling import BottomK
from pdd_stream.runtime.threads import Threads
from pdd_stream.store.fingerprints import fingerprint
from pdd_stream.store.rows import settle
from pdd_stream.store.transform import with_directions
from pdd_stream.tables import Block, Table, no_rows_error

LEAST_ROWS = 2
# A smaller group is served better by the pooled detector than by one of its own.
LEAST_GROUP_ROWS = 100
POOLED_ROWS = 20_000


class Learned(NamedTuple):
    detector: Detector
    positions: np.ndarray
    calibration: Calibration | None
    held_out: np.ndarray
    held: int
    order: str
    is_whole: bool


def build(tables: list[Table], request: FitRequest, run: Run) -> Model:
    """Fit mixed tables, one after another. Under separate calibration the model has none yet."""
    source = _source(tables, request, run)
    stream = Stream(source, request) if source.tables[0].one_shot else None
    sample = stream.read(source) if stream else draw(source, request.seed)
    if (total := sample.counts.total()) < LEAST_ROWS:
        few = f"No threshold can be set with n_samples={total}; give more normal rows."
        raise InputError(few) if total else no_rows_error(source.tables[0])
    source, dimensions = screened(source, sample, request)
    table, maker = source.tables[0], Maker.of(request, source, sample)
    with run.progress.phase("choosing prototypes"):
        if request.per_group:
            learned = _for_each_group(maker, source, sample, dimensions)
        else:
            images = table.recipe.channel_axis is not None
            made = lesson(maker, sample.rows, total, images, None if stream else sample.n_rows)
            if stream and not made.is_whole:
                learned = [_streamed(made, stream, source)]
            else:
                learned = _finished({EVERY_ROW: made}, source, dimensions)
    sides = None
    if table.index_name or table.category_names:
        positions = np.concatenate([one.positions for one in learned])
        sides = stream.sides_at(positions, table) if stream else source.gather(positions)
    return _assembled(learned, sides, source, sample, request)


def _source(tables: list[Table], request: FitRequest, run: Run) -> Passes:
    if request.per_group and any(table.group_name is None for table in tables):
        raise InputError("per_group needs a group column; open the table with group.")
    if request.metric == "angular" and not tables[0].width:
        raise InputError("The angular metric needs numeric columns; choose the euclidean one.")
    limits, ready = Limits.of(tables[0], request, run.memory), []
    for table, role in zip(tables, ("input", "new rows"), strict=False):
        table = with_directions(table, request.outline)
        run.guards.append(table.check_unchanged)
        # Rows are copied only if workers cannot read them, or if they are the stream of an update.
        workers = None if request.rolling else run.cluster
        copies = len(tables) > 1 if table.one_shot else bool(workers and not table.portable)
        if workers and table.portable:
            workers.check_visible(table.paths)
        ready.append(settle(table, run, role) if copies else table)
    if run.workdir.kept and not ready[0].one_shot:
        run.resume(__version__, [fingerprint(table) for table in ready], request)
    return Passes(tuple(ready), request.rolling, limits, run)


def _for_each_group(maker: Maker, source: Passes, sample: Sample, dimensions: int) -> list[Learned]:
    """The pooled detector, and then one for each group that is large enough."""
    rows, counts, groups = sample.rows, sample.counts, sample.by_group()
    names = [name for name in groups if counts[name] >= LEAST_GROUP_ROWS]
    needed = sum(min(count, 2 * LEAST_GROUP_ROWS) for count in counts.values())
    source.limits.require(needed, dimensions, f"a detector for each of {len(names):,} groups")
    if small := [name for name in groups if counts[name] < LEAST_GROUP_ROWS]:
        warn(
            f"{len(small):,} of {len(groups):,} groups, such as {small[0]!r}, have fewer than "
            f"{LEAST_GROUP_ROWS} rows, so they use the pooled detector."
        )
    # Small groups keep the threads busier side by side, as far as the budget holds their points.
    largest = max((len(groups[name]) for name in names), default=1)
    at_once = max(min(maker.threads.count, len(names), sample.room // (2 * largest)), 1)
    own = replace(maker, threads=Threads(maker.threads.count // at_once))

    def learn(name: str) -> Lesson | Learned:
        made = lesson(own, rows.picked(groups[name]), counts[name], False, None)
        is_all = made.is_whole or source.tables[0].one_shot
        return _learned(made, name, None, len(made.held), source) if is_all else made

    found = dict(zip(names, Threads(at_once).map(learn, names), strict=True))
    drafted = {name: one for name, one in found.items() if isinstance(one, Lesson)}
    found |= zip(drafted, _finished(drafted, source, dimensions), strict=True)
    learned = [one for one in found.values() if isinstance(one, Learned)]

    held = np.concatenate([holdout.NOTHING.ranges, *(one.held_out for one in learned)])
    keys = np.where(np.isin(rows.positions, held[:, 0]), np.inf, rows.keys)
    for name in small:
        keys[groups[name]] /= POOLED_ROWS  # they have no other detector, so they come first
    count = min(POOLED_ROWS, int(np.isfinite(keys).sum()))
    pooled_rows = rows.picked(np.sort(np.argsort(keys)[:count]))
    pooled = _learned(lesson(maker, pooled_rows, count, False, None), None, None, 0, source)
    return [pooled._replace(held_out=held[:0], held=0, is_whole=False), *learned]


def _finished(lessons: dict[str, Lesson], source: Passes, dimensions: int) -> list[Learned]:
    """Finish drafts, after one pass for all those whose rows the sample does not hold."""
    limits, tails = source.limits, {}
    for name, made in lessons.items():
        if not made.is_whole:
            draft, request = made.draft, made.draft.maker.request
            # Among dirty rows the worst served are the anomalies.
            size = 0 if request.contamination else selection.POOL_PER_PICK * draft.room
            pool = BottomK(min(size, len(draft.rows.keys) // 8), cutoff=0.0)
            novelty, points = draft.features.novelty, draft.typical_points()
            assert novelty is not None
            tails[name] = Tail(draft.features, novelty, points, made.ranges, pool)

    def gathered() -> Arrays:
        source.feed(Tails(tails, limits.per_group), "looking for rare rows", dimensions)
        saved = (tail.saved().items() for tail in tails.values())
        return {f"{at}.{key}": array for at, items in enumerate(saved) for key, array in items}

    shares: list[Arrays] = [{} for _ in tails]
    for key, array in (source.run.step("tails", gathered) if tails else {}).items():
        at, _, field = key.partition(".")
        shares[int(at)][field] = array
    found, learned = dict(zip(tails, shares, strict=True)), []
    for name, made in lessons.items():
        others, held = None, made.n_held
        if name in tails:
            others, novelty, held = tails[name].restored(found[name], made.draft.rows)
            made = with_novelty(made, novelty)
        learned.append(_learned(made, name if limits.per_group else None, others, held, source))
    return learned


def _streamed(made: Lesson, stream: Stream, source: Passes) -> Learned:
    """Finish a draft with what the only pass found.

    That pass could not know which rows would be held out. So they are scored before the model
    learns which values they showed, which can only lower its false alarms.
    """
    others, novelty = stream.finds(made, source.tables[0])
    learned = _learned(made, None, others, int(np.diff(made.ranges).sum()), source)
    if made.total < stream.sample.n_rows:  # the usable rows within the ranges were not counted
        learned = _holding_only_scored(learned, made)
    features = learned.detector.features
    if novelty is None or features.novelty is None:
        return learned
    features = replace(features, novelty=replace(novelty, distance=features.novelty.distance))
    return learned._replace(detector=replace(learned.detector, features=features))


def _learned(
    made: Lesson, group: str | None, others: Rows | None, held: int, source: Passes
) -> Learned:
    detector, positions = made.draft.finished(others)
    request, ranges, calibration = made.draft.maker.request, made.ranges, None
    if request.calibration != "separate":
        scores = (
            _held_scores(made, detector, source) if made.needs_pass else made.scores_of(detector)
        )
        asked = (request.rate, made.kind, request.contamination)
        calibration = Calibration.as_near_as_allowed(scores, *asked)
        detector = detector.novel_beyond(calibration.threshold(0.0))
    detector = replace(detector, group=group)
    learned = Learned(detector, positions, calibration, ranges, held, made.order, made.is_whole)
    # A group's ranges span other groups' rows.
    return _holding_only_scored(learned, made) if request.per_group else learned


def _holding_only_scored(learned: Learned, made: Lesson) -> Learned:
    ranges = made.draft.rows.positions[made.held, None] + [0, 1]
    return learned._replace(held_out=ranges, held=len(made.held))


def _held_scores(made: Lesson, detector: Detector, source: Passes) -> np.ndarray:
    rate, memory = made.draft.maker.request.rate, source.run.memory
    sample = BottomK(min(most_rows(rate), memory // (4 * BYTES_PER_SCORE)))
    source.feed(
        HeldScores(detector, made.ranges, sample), "calibrating", detector.features.dimensions
    )
    _, scores = sample.result() or (None, made.scores_of(detector))
    return scores


def _assembled(
    learned: list[Learned], sides: Block | None, source: Passes, sample: Sample, request: FitRequest
) -> Model:
    run, table, last = source.run, source.tables[0], learned[-1]
    detectors, calibration = tuple(one.detector for one in learned), last.calibration
    _tell_of_calibration(learned, request, run)
    if request.per_group and calibration is not None:
        own = [one.calibration for one in learned]
        detectors, calibration = by_group(detectors, own, request.rate)
    run.check_inputs()
    held_out = holdout.merged(*np.concatenate([one.held_out for one in learned]).T)
    stats: dict[str, Any] = {"sampled_rows": sample.held}
    stats["held_out_as"] = last.order if len(held_out) else None
    blank = np.isnan(np.fmax.reduce(sample.rows.cells[:, : table.width]))
    record = Record(
        rows=np.concatenate([one.positions for one in learned]),
        ids=None if sides is None else sides.index,
        categories=None if sides is None else sides.categories,
        feature_names=table.feature_names,
        index_name=table.index_name,
        ids_in_utc=table.times_in_utc,
        recipe=replace(table.recipe, blank=tuple(compress(table.recipe.columns, blank))),
        n_rows=sample.n_rows,
        n_training=sample.counts.total() - sum(one.held for one in learned),
        held_out=held_out,
        settings=asdict(request),
        stats=stats,
        complete=False,
        exact_radii=all(one.is_whole for one in learned)
        and not (request.contamination or request.rolling),
    )
    return Model(detectors=detectors, calibration=calibration, record=record)


def _tell_of_calibration(learned: list[Learned], request: FitRequest, run: Run) -> None:
    found = [(one.detector.group, one.calibration) for one in learned if one.calibration]
    if found and request.calibration == "auto" and learned[-1].order == "blocks":
        say_ordered(run.progress)
    if any(one.kind == "folds" for _, one in found):
        run.progress.say(
            "There are too few rows to hold any out, so the threshold comes from five folds; the "
            "false-alarm rate is then measured, not proven."
        )
    if short := [(group, one) for group, one in found if one.false_alarm_rate > request.rate]:
        group, one = short[-1]
        whose = "" if group is None else f" in {len(short):,} groups, such as {group!r}"
        remedy = (
            "rows"
            if all(one.is_whole for one in learned[request.per_group :])
            else "memory or rows"
        )
        warn(
            f"A false-alarm rate of {request.rate:g} takes {rows_needed(request.rate):,} rows to "
            f"calibrate on, but there are {len(one.scores):,}{whose}; the threshold is their "
            f"largest score, for about {one.false_alarm_rate:.2%} false alarms. Give more {remedy}."
        )
