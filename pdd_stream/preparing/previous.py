"""Checking that the old rows given to `update` are those that the model was made from."""

from pdd_stream.model import Model
from pdd_stream.model.reading import same_rows
from pdd_stream.runtime.errors import InputError
from pdd_stream.tables import Table

SPOT_CHECKS = 200


def check_previous(model: Model, rows: int, table: Table | None) -> None:
    """`rows` is their number. Without a `table` to look into, that is all that is checked."""
    if rows != model.n_rows:
        raise not_previous(f"it has {rows:,} rows, and the model was made from {model.n_rows:,}")
    some = slice(None, None, len(model) // SPOT_CHECKS + 1)
    if table and not same_rows(table.take(model.rows[some])[0], model.prototypes[some]).all():
        raise not_previous("the prototypes are not at their positions in it")


def not_previous(reason: str) -> InputError:
    return InputError(
        f"previous is not the data that the model was made from ({reason}); "
        "give all of that data, in the same order and with the same filters."
    )
