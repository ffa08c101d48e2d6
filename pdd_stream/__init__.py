"""Condense a table of normal rows into a few prototypes that tell normal rows from novel ones.

Public names are resolved on first use, so importing the package loads neither Numba nor h5py.
"""

# Dask needs these modules, which can no longer be loaded once the main thread has ended.
import concurrent.futures.process
import concurrent.futures.thread  # noqa: F401
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pdd_stream._condense import condense as condense
    from pdd_stream._coreset import coreset as coreset
    from pdd_stream._deduplicate import deduplicate as deduplicate
    from pdd_stream._fit import fit as fit
    from pdd_stream._update import update as update
    from pdd_stream.audit.evaluate import Evaluation as Evaluation
    from pdd_stream.audit.evaluate import evaluate as evaluate
    from pdd_stream.audit.report import write_report as write_report
    from pdd_stream.audit.verify import Verification as Verification
    from pdd_stream.audit.verify import verify as verify
    from pdd_stream.model.explanation import Explanation as Explanation
    from pdd_stream.model.explanation import Reasons as Reasons
    from pdd_stream.model.incidents import Incident as Incident
    from pdd_stream.model.model import Model as Model
    from pdd_stream.model.model import load as load
    from pdd_stream.model.monitor import Monitor as Monitor
    from pdd_stream.model.scoring import ScoreChunk as ScoreChunk
    from pdd_stream.results import Tally as Tally
    from pdd_stream.results import write_scores as write_scores
    from pdd_stream.runtime.errors import DataWarning as DataWarning
    from pdd_stream.runtime.errors import InputError as InputError
    from pdd_stream.search.neighbours import distance_outliers as distance_outliers
    from pdd_stream.search.neighbours import knn as knn
    from pdd_stream.tables.api import Table as Table
    from pdd_stream.tables.api import open_table as open_table

__version__ = "0.1.0"

_HOMES = {
    "DataWarning": "runtime.errors",
    "Evaluation": "audit.evaluate",
    "Explanation": "model.explanation",
    "Incident": "model.incidents",
    "InputError": "runtime.errors",
    "Model": "model.model",
    "Monitor": "model.monitor",
    "Reasons": "model.explanation",
    "ScoreChunk": "model.scoring",
    "Table": "tables.api",
    "Tally": "results",
    "Verification": "audit.verify",
    "condense": "_condense",
    "coreset": "_coreset",
    "deduplicate": "_deduplicate",
    "distance_outliers": "search.neighbours",
    "evaluate": "audit.evaluate",
    "fit": "_fit",
    "knn": "search.neighbours",
    "load": "model.model",
    "open_table": "tables.api",
    "update": "_update",
    "verify": "audit.verify",
    "write_report": "audit.report",
    "write_scores": "results",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
