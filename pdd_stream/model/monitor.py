"""`Monitor`: scoring rows as they come, with each group's recent past and its incidents."""

import base64
import json
from datetime import UTC, datetime
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pdd_stream.model.features import IS_REPEAT, MAX_SCALED_VALUE, row_feature
from pdd_stream.model.fitted import as_fitted
from pdd_stream.model.incidents import Incident, IncidentFinder
from pdd_stream.model.intervals import NO_TIME, GapOption, number_groups, to_microseconds
from pdd_stream.model.scoring import BlockScorer, Scan, ScoreChunk, block_of
from pdd_stream.runtime.defaults import DEFAULT_MEMORY
from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.memory import parse_memory
from pdd_stream.runtime.parallel import Threads
from pdd_stream.tables import Block, TableReader
from pdd_stream.tables.ids import spell_id

if TYPE_CHECKING:
    from pdd_stream.model.model import Model

MAX_INCIDENTS = 1000
STATE_VERSION = 1
# So many kinds of dict are read without a table. Each group and category makes a kind of its own.
MAX_KINDS = 10_000
_NUMBER_TYPES = frozenset({float, int, np.float64, np.int64})


class _Kind(NamedTuple):
    """A dict that was read as a table, which shows how to read others with its keys and texts."""

    block: Block
    group_name: str
    scorer: BlockScorer


class Monitor:
    """Online anomaly detection: scores rows as they come, and remembers each group's recent past.

    Get one from `Model.monitor`. However the rows are split into calls, their scores are the same,
    to the last bit, as those of one `anomaly_score` over all of them. That holds while each group's
    rows come in time order from call to call; a late row is judged apart from the others. A
    temporal model's incidents count a row once, if it comes again within 4,096 rows.

    A monitor changes with each call, so threads must not share one. It pickles, with its model.

    Attributes
    ----------
    model : Model
        The model that it scores by.

    Examples
    --------
    >>> import numpy as np, pdd_stream as ps
    >>> heat = 20 + np.sin(np.arange(1000) / 20) + np.random.default_rng(0).normal(0, 0.05, 1000)
    >>> monitor = ps.fit({"heat": heat}, temporal=True).monitor(min_rows=10)
    >>> for _ in range(50):
    ...     chunk = monitor.score({"heat": 20.3})
    >>> chunk.label, monitor.incidents[0].reason
    (array([-1], dtype=int8), 'heat stuck')
    """

    def __init__(
        self, model: "Model", gap: GapOption = None, min_rows: int = 1, once_in: GapOption = None
    ) -> None:
        self.model, self._options = model, (gap, min_rows, once_in)
        self._fitted = fitted = as_fitted(model)
        self._reader = fitted.new_reader()
        self._finder = IncidentFinder(model, None, gap, min_rows, once_in, MAX_INCIDENTS)
        self._kinds: dict[tuple[Any, ...], _Kind] = {}
        self._has_warned = False
        spec = fitted.spec
        self._texts = [*spec.categories, *([] if spec.group is None else [spec.group])]

    def score(
        self, rows: Any, *, memory: str | float = DEFAULT_MEMORY, threads: int | None = None
    ) -> ScoreChunk:
        """Online scoring: score the next rows, and take them into the history and the incidents.

        A call that fails takes none of its rows, so they can be repaired and given again.

        Parameters
        ----------
        rows : dict, Table or source
            One row as a dict, which is quickest, or any number of them.
        memory, threads
            As for `Model.anomaly_score`. The result holds the rows, beside that budget.

        Returns
        -------
        ScoreChunk
            The results, which `explain` can give reasons for. `start` counts the earlier rows.

        Raises
        ------
        InputError
            If a column is lacking, or a cell is infinite or a word.

        Examples
        --------
        >>> import numpy as np, pdd_stream as ps
        >>> model = ps.fit({"heat": np.random.default_rng(0).normal(20, 1, 500)})
        >>> monitor = model.monitor()
        >>> monitor.score({"heat": 35.0}).label.tolist()
        [-1]
        """
        if type(rows) is dict:
            kind = self._kinds.get(self._classify(rows))
            block = kind and self._read_dict(rows, kind.block)
            if kind and block:
                return self._score_row(kind, block)
        table, start = self._fitted.open(rows), self.n_rows
        scan = Scan.within(table, parse_memory(memory), "scoring", self._finder.reserved)
        scorer = BlockScorer(
            self._fitted, scan, Threads(threads), self._has_warned, reader=self._reader
        )
        self._finder.follow(table)
        with self._reader.undo_on_error():
            chunk = scorer.score_whole()
            self._finder.add(chunk)
        self._has_warned, chunk.start = scorer.quiet, start
        if type(rows) is dict and len(chunk) == 1:
            self._learn_kind(rows, block_of(chunk)._replace(values=chunk.values), scorer)
        return chunk

    @property
    def incidents(self) -> list[Incident]:
        """The incidents so far, the highest peak first: the ongoing ones, and the 1,000 worst."""
        self._finder.keep_ended(MAX_INCIDENTS)
        return list(self._finder.worst_first())

    @property
    def n_rows(self) -> int:
        """How many rows it has been given. The positions in its incidents count all of them."""
        return self._finder.n_rows

    def forget_ended(self) -> None:
        """Acknowledgement: drop the incidents that are not ongoing, once they have been reported.

        An ongoing incident stays, so you will see it again.

        Examples
        --------
        >>> import numpy as np, pdd_stream as ps
        >>> model = ps.fit({"heat": np.random.default_rng(0).normal(20, 1, 500)})
        >>> monitor = model.monitor()
        >>> chunk = monitor.score({"heat": [35.0] + [20.0] * 10})
        >>> len(monitor.incidents)
        1
        >>> monitor.forget_ended()
        >>> monitor.incidents
        []
        """
        self._finder.keep_ended(0)

    def follow(self, table: TableReader) -> IncidentFinder:
        """For the nightly job: return the finder, ready for the chunks of `table`.

        The job knows best which rows it has reported, so the monitor does not look for those.
        """
        self._reader.ignore_old_repeats()
        self._finder.follow(table)
        return self._finder

    def to_json(self) -> str:
        """Checkpointing: return the histories and the incidents as JSON text, for `restore`.

        The text does not hold the model or the options of the monitor, so keep those too.

        Examples
        --------
        >>> import numpy as np, pdd_stream as ps
        >>> model = ps.fit({"heat": np.random.default_rng(0).normal(20, 1, 500)})
        >>> monitor = model.monitor()
        >>> model.monitor().restore(monitor.to_json())
        """
        state = {"version": STATE_VERSION, "columns": self._fitted.column_names}
        state |= {"history": self._reader.to_dict(), "incidents": _encode(self._finder.get_state())}
        return json.dumps(state)

    def restore(self, text: str) -> None:
        """Checkpointing: go on from where the monitor that gave `to_json` was.

        That monitor may have had another model, such as the one before a refit. What this model
        cannot use, because its columns or its kind of history differ, starts afresh. Nothing in the
        text is executed.

        Raises
        ------
        InputError
            If the text is damaged, or comes from a newer release.

        Examples
        --------
        >>> import numpy as np, pdd_stream as ps
        >>> model = ps.fit({"heat": np.random.default_rng(0).normal(20, 1, 500)})
        >>> monitor = model.monitor()
        >>> chunk = monitor.score({"heat": 35.0})
        >>> restarted = model.monitor()
        >>> restarted.restore(monitor.to_json())
        >>> restarted.incidents[0].reason
        'heat too high'
        """
        fresh = Monitor(self.model, *self._options)
        try:
            state = json.loads(text)
            if state["version"] > STATE_VERSION:
                raise InputError("This monitor was saved by a newer release; upgrade pdd-stream.")
            if state["columns"] == self._fitted.column_names:
                fresh._reader.restore(state["history"], self._fitted.width)
                fresh._finder.set_state(_decode(state["incidents"]))
        except InputError:
            raise
        except (ValueError, LookupError, TypeError) as error:
            raise InputError("This text is not the saved state of a monitor.") from error
        vars(self).update(vars(fresh))

    def __reduce__(self) -> tuple[Any, ...]:
        return Monitor, (self.model, *self._options), self.to_json()

    def __setstate__(self, text: str) -> None:
        self.restore(text)

    def __repr__(self) -> str:
        return f"<Monitor after {self.n_rows:,} rows>"

    # Opening a table takes many times as long as scoring one row. So once a dict has been read as a
    # table, and `_read_dict` has found the same, others of its kind are read by that alone.

    def _classify(self, row: dict[Any, Any]) -> tuple[Any, ...]:
        time = row.get(self._fitted.spec.index)
        spelt = len(time) if type(time) is str else getattr(time, "tzinfo", None) is None
        texts = (row.get(name) for name in self._texts)
        return *row, type(time), spelt, *(repr(text) for text in texts)

    def _learn_kind(self, row: dict[Any, Any], block: Block, scorer: BlockScorer) -> None:
        spec = self._fitted.spec
        if spec.na_values or spec.time_format or block.usable is not None:
            return
        quick = self._read_dict(row, block)
        if quick is None or not np.array_equal(quick.values, block.values):
            return
        if block.index is None or np.array_equal(quick.index, block.index):  # type: ignore[arg-type]
            for key in list(islice(self._kinds, max(len(self._kinds) + 1 - MAX_KINDS, 0))):
                del self._kinds[key]
            # All the kinds share one scorer, since each would keep its table.
            scorer = next(iter(self._kinds.values())).scorer if self._kinds else scorer
            name = number_groups(block.group, 1)[0][0]
            self._kinds[self._classify(row)] = _Kind(block, name, scorer)

    def _read_dict(self, row: dict[Any, Any], like: Block) -> Block | None:
        """Return a row of plain numbers as a block, with the texts of `like`; or else None."""
        spec = self._fitted.spec
        cells = [row.get(name) for name in spec.columns]
        if not _NUMBER_TYPES.issuperset(map(type, cells)):
            return None
        index = (
            None
            if like.index is None
            else _read_time(row.get(spec.index), like.index.dtype, spec.timezone)
        )
        if (index is None) != (like.index is None) or not sum(map(abs, cells)) < MAX_SCALED_VALUE:  # type: ignore[arg-type]
            return None
        return Block(
            0, np.array([cells], np.float64), None, index, like.group, None, like.categories
        )

    def _score_row(self, kind: _Kind, block: Block) -> ScoreChunk:
        raw, start = self._reader.read(block), self.n_rows
        chunk = kind.scorer.make_chunk(block, raw)
        if chunk.label[0] < 0:
            self._finder.follow(self._finder.table)
            self._finder.add(chunk)
        elif self._fitted.temporal and row_feature(raw, self._fitted.width, IS_REPEAT)[0]:
            self._finder.n_rows += 1
        else:
            times = to_microseconds(block.index) if self._finder.needs_times else None
            self._finder.add_accepted_row(
                kind.group_name, NO_TIME if times is None else int(times[0])
            )
        chunk.start = start
        return chunk


def resume_incidents(monitor: Monitor, table: TableReader) -> IncidentFinder:
    """Return a finder that goes on from a monitor's incidents with the chunks of `table`."""
    finder = monitor.follow(table)
    finder.begin_batch()
    return finder


def _read_time(time: Any, dtype: np.dtype, zone: str | None) -> np.ndarray | None:
    """Return the index of one row, or None if a table had better read it."""
    if dtype.kind != "M":
        is_plain = type(time) is str or (type(time) in _NUMBER_TYPES and abs(time) < 2**63)
        return np.array([time], dtype if dtype.kind == "T" else None) if is_plain else None
    if type(time) is str:
        try:
            time = datetime.fromisoformat(time) if time[4:5] == "-" and len(time) < 33 else None
        except ValueError:
            return None
    if zone and getattr(time, "tzinfo", None) is None:
        return None
    if hasattr(time, "to_datetime64"):
        time = time.to_datetime64()
    elif isinstance(time, datetime):
        time = np.datetime64(time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time)
    if type(time) is not np.datetime64:
        return None
    index = np.array([time], dtype)
    return index if index[0] == time else None


def _encode(value: Any) -> Any:
    """Return nested tuples of plain values, bytes and times in the types of JSON."""
    if isinstance(value, tuple | list):
        return [_encode(item) for item in value]
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, np.datetime64 | np.timedelta64):
        return {"time": int(value.astype(np.int64)), "type": value.dtype.str}
    return value if value is None or isinstance(value, str | int | float) else spell_id(value)


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decode, value))
    if not isinstance(value, dict):
        return value
    if "bytes" in value:
        return base64.b64decode(value["bytes"])
    return np.int64(value["time"]).astype(value["type"])
