"""Opening the estimators that earlier releases pickled.

A pickle names the module of each class in it, and holds each object's attributes. So the old names
are made to lead somewhere, and `upgrade_state` turns old attributes into today's.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from pdd_stream.estimators.subset import NeighbourNorm
from pdd_stream.model.detector import Detector
from pdd_stream.model.fitted import Fitted
from pdd_stream.model.model import Model
from pdd_stream.runtime.arrays import within
from pdd_stream.runtime.errors import InputError
from pdd_stream.search.index import Index
from pdd_stream.search.transform import Transform
from pdd_stream.tables.source import Role
from pdd_stream.tables.spec import ReadSpec


class Retired:
    """Stands for an object of a class that is gone, and only holds what was pickled of it."""

    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: Any) -> "Retired":
        retired = super().__new__(cls)
        retired.arguments = arguments
        return retired

    def __setstate__(self, state: Any) -> None:
        # A class with slots has its state in the second of a pair. Only the old options have
        # theirs in a list, and they are not needed.
        if not isinstance(state, list):
            vars(self).update(state[1] if isinstance(state, tuple) else state)


def register_old_names(module: str, **classes: type) -> None:
    """Let `pickle` find classes in a module of this library that has lost them, or is gone."""
    path = f"pdd_stream.{module}"
    try:
        home = import_module(path)
    except ModuleNotFoundError:
        home = sys.modules[path] = ModuleType(path)
    for name, found in classes.items():
        vars(home).setdefault(name, found)


register_old_names("estimators.norms", NeighbourNorm=NeighbourNorm, HeldPoints=Index)
register_old_names("estimators.uncondensed", _LazyScorer=Retired)
register_old_names("tables.recipe", Recipe=ReadSpec)
register_old_names("tables.columns.fields", Role=Role, Field=Retired, Source=Retired)
# These made up the table that an NNDD kept if its rows exceeded `memory`.
register_old_names("store.rows", TrainingRows=Retired)
register_old_names("tables.arrays.lazy", SlicedArray=Retired)
register_old_names("tables.arrays.rows", MemoryArray=Retired)
register_old_names("tables.formats.lazy", SlicedArray=Retired)
register_old_names("tables.options", Options=Retired)
register_old_names("tables.parts", Part=Retired)
register_old_names("tables.positions", Extents=Retired, Layout=Retired)
register_old_names("tables.shards", Shard=Retired, Span=Retired)
register_old_names("tables.sources", Field=Retired, Source=Retired)
register_old_names("tables.table", Table=Retired)


def upgrade_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes that a fitted estimator of an earlier release has today."""
    state = dict(state)
    state["_spec"] = state.pop("_recipe", None)
    if state.pop("_scorer", None) is not None:
        state["model_"] = _make_pdd_model(state, state.pop("_transform"))
    if "_reference" in state and not isinstance(state["_reference"], Index):
        transform = state["_transform"]
        points = transform.apply(_recover_rows(state["_reference"]))
        state["_reference"] = Index(points, transform.metric)
    return state


def _make_pdd_model(state: dict[str, Any], transform: Transform) -> Model:
    """The pickle knows nothing of the rows that were not kept, so the model claims nothing."""
    support, k = state["support_"], state["k_"] or 1
    detector = Detector.of_balls(
        state["prototypes_"], state["radii_"], k, state["theta_"], transform
    )
    fitted = Fitted(
        detectors=(detector,),
        rows=support,
        feature_names=state.get("feature_names_in_"),
        n_rows=support.max(initial=-1) + 1,
        n_training=len(support),
        complete=False,
        stored_spec=state["_spec"],
    )
    return Model(fitted)


def _recover_rows(reference: Any) -> np.ndarray:
    """Return the training rows of an old NNDD that kept a table of arrays in memory."""
    table = vars(reference.table)
    rows = np.vstack([_recover_shard(shard) for shard in table.get("shards") or table["parts"]])
    training = ~within(reference.held_out, np.arange(len(rows)))
    if table["_mask"] is not None:
        training &= table["_mask"]
    # Any row that was not finite, or had no direction, was skipped or else refused by `fit`.
    training &= np.isfinite(rows).all(axis=1)
    if reference.transform.metric == "angular" and reference.transform.divisor is None:
        training &= rows.any(axis=1)
    return rows[training]


def _recover_shard(shard: Any) -> np.ndarray:
    state, pieces = vars(shard), []
    spans = state.get("runs") or [span.arguments for span in state["spans"]]
    is_filtered = state.get("filters") or state.get("conditions")
    is_file = getattr(shard.source, "path", None) is not None
    for field, columns, *fillers in spans:
        if is_file or is_filtered or field.decode or any(fillers):
            raise InputError(
                "This NNDD was pickled by an earlier release with only a description of how to "
                "read its training rows; fit it again."
            )
        values = field.array.array
        values = values.toarray() if hasattr(values, "toarray") else np.asarray(values)
        pieces.append(values.reshape(len(values), -1)[:, columns])
    return np.hstack(pieces)
