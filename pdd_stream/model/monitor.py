"""`Monitor`: scoring rows as they come, with each group's recent past and its incidents."""

import base64
import json
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import numpy as np

from pdd_stream.model.features import MAX_SCALED_VALUE
from pdd_stream.model.fitted import as_fitted
from pdd_stream.model.incidents import Incident, IncidentFinder
from pdd_stream.model.intervals import GapOption, number_groups
from pdd_stream.model.scoring import BlockScorer, Scan, ScoreChunk, block_of
from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.memory import parse_memory
from pdd_stream.runtime.parallel import Threads
from pdd_stream.runtime.parameters import DEFAULT_MEMORY
from pdd_stream.tables import Block, TableReader
from pdd_stream.tables.ids import spell_id
from pdd_stream.tables.spec import ReadSpec

if TYPE_CHECKING:
    from pdd_stream.model.model import Model

MAX_INCIDENTS = 1000
STATE_VERSION = 1
# So many kinds of dict are read without a table. Each group and category makes a kind of its own.
MAX_KINDS = 10_000
_NUMBER_TYPES = frozenset({float, int, np.float64, np.int64})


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
        self._reader, self._dicts = fitted.new_reader(), _DictReader(fitted.spec)
        self._finder = IncidentFinder(fitted, None, gap, min_rows, once_in)
        self._max_pieces, self._has_warned = 2 * MAX_INCIDENTS, False
        # The scorer of the last dict that was read as a table serves those that are not.
        self._dict_scorer: BlockScorer | None = None
        # The open runs that `mark_alarms` has left here.
        self._run_lengths: dict[str, int] = {}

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
        start, found = self.n_rows, self._dicts.read(rows) if type(rows) is dict else None
        if found and self._dict_scorer:
            block, group = found
            chunk = self._dict_scorer.make_chunk(block)
            self._finder.add_row(chunk, group)
        else:
            chunk = self._score_table(rows, parse_memory(memory), Threads(threads))
        if self._finder.joiner.n_pieces > self._max_pieces:
            self._keep_ended(MAX_INCIDENTS)
        chunk.start = start
        return chunk

    @property
    def incidents(self) -> list[Incident]:
        """The incidents so far, the highest peak first: the ongoing ones, and the 1,000 worst."""
        self._keep_ended(MAX_INCIDENTS)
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
        self._keep_ended(0)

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
        state = {
            "version": STATE_VERSION,
            "columns": self._fitted.column_names,
            "history": self._reader.to_dict(),
            "incidents": self._finder.get_state(),
        }
        if self._run_lengths:
            state["runs"] = self._run_lengths
        return json.dumps(state, default=_encode)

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
                fresh._run_lengths = dict(state.get("runs", {}))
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

    def _score_table(self, rows: Any, memory: int, threads: Threads) -> ScoreChunk:
        scan = Scan.within(self._fitted.open(rows), memory, "scoring", self._finder.reserved)
        scorer = BlockScorer(self._fitted, scan, threads, self._has_warned, reader=self._reader)
        self._finder.follow(scan.table)
        with self._reader.undo_on_error():
            chunk = scorer.score_whole()
            self._finder.add(chunk)
        self._has_warned = scorer.quiet
        if type(rows) is dict and len(chunk) == 1:
            self._dicts.learn(rows, block_of(chunk)._replace(values=chunk.values))
            self._dict_scorer = scorer
        return chunk

    def _keep_ended(self, count: int) -> None:
        self._finder.keep_ended(count)
        self._max_pieces = max(2 * self._finder.joiner.n_pieces, 100)


def resume_incidents(monitor: Monitor, table: TableReader) -> IncidentFinder:
    """Return a finder that goes on from a monitor's incidents with all the chunks of `table`.

    It serves the nightly job. That knows best which rows it has reported, so from now on the
    monitor does not look for those.
    """
    if table.index_name is None:
        # Such incidents are placed by their positions in the table, so none can go on.
        return IncidentFinder(monitor._fitted, table, *monitor._options)
    monitor._reader.ignore_old_repeats()
    monitor._finder.follow(table)
    monitor._finder.begin_batch()
    return monitor._finder


def count_groups(monitor: Monitor) -> int:
    """Return about how many groups a monitor remembers."""
    return max(len(monitor._reader.groups), len(monitor._run_lengths))


class _DictReader:
    """Reads a dict as one row, since opening a table takes many times as long as scoring that.

    Dicts are of one *kind* if they have the same keys and texts, and spell their time alike. A kind
    is read here only once a table has read one of them, with the same result.
    """

    def __init__(self, spec: ReadSpec) -> None:
        self._spec = spec
        self._texts = [*spec.categories, *([] if spec.group is None else [spec.group])]
        # For each kind, the row as the table read it, and the name of its group.
        self._kinds: dict[tuple[Any, ...], tuple[Block, str]] = {}

    def read(self, row: dict[Any, Any]) -> tuple[Block, str] | None:
        """Return the row and the name of its group, or None if a table must read it."""
        like, group = self._kinds.get(self._classify(row), (None, ""))
        block = like and self._read_like(row, like)
        return (block, group) if block else None

    def learn(self, row: dict[Any, Any], block: Block) -> None:
        """Take note that a table has read `row` as `block`."""
        if self._spec.na_values or self._spec.time_format or block.usable is not None:
            return
        quick = self._read_like(row, block)
        if quick is None or not np.array_equal(quick.values, block.values):
            return
        if quick.index is None or np.all(quick.index == block.index):
            if len(self._kinds) >= MAX_KINDS:
                del self._kinds[next(iter(self._kinds))]
            (group,), _ = number_groups(block.group, 1)
            self._kinds[self._classify(row)] = block, group

    def _classify(self, row: dict[Any, Any]) -> tuple[Any, ...]:
        time = row.get(self._spec.index)
        spelt = len(time) if type(time) is str else getattr(time, "tzinfo", None) is None
        return *row, type(time), spelt, *(repr(row.get(name)) for name in self._texts)

    def _read_like(self, row: dict[Any, Any], like: Block) -> Block | None:
        """Return a row of plain numbers as a block, with the texts of `like`; or else None."""
        cells: list[Any] = [row.get(name) for name in self._spec.columns]
        are_numbers = _NUMBER_TYPES.issuperset(map(type, cells))
        if not (are_numbers and sum(map(abs, cells)) < MAX_SCALED_VALUE):
            return None
        index = None
        if like.index is not None:
            index = _read_time(row.get(self._spec.index), like.index.dtype, self._spec.timezone)
            if index is None:
                return None
        values = np.array([cells], np.float64)
        return Block(0, values, None, index, like.group, None, like.categories)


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
    """Return what JSON has no type for in its types: bytes, a time, or another kind of id."""
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, np.datetime64 | np.timedelta64):
        return {"time": int(value.astype(np.int64)), "type": value.dtype.str}
    return spell_id(value)


def _decode(value: Any) -> Any:
    """Undo `_encode` throughout some JSON, and make tuples of its lists."""
    if isinstance(value, list):
        return tuple(map(_decode, value))
    if not isinstance(value, dict):
        return value
    if "bytes" in value:
        return base64.b64decode(value["bytes"])
    return np.int64(value["time"]).astype(value["type"])
