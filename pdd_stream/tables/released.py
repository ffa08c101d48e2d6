"""Tables inside the pickles of version 0.1.0, where NNDD kept a large table's description."""

from typing import Any

from pdd_stream.tables.columns import Columns
from pdd_stream.tables.files import open_file
from pdd_stream.tables.options import Options
from pdd_stream.tables.parts import Part


def parts_again(state: dict[str, Any]) -> tuple[list[Part], Options]:
    """Return today's parts for a pickled table: the same features of the same rows."""
    kept = ("dataset", "where", "missing", "decimal", "header")
    given = {name: getattr(state["options"], name) for name in kept}
    parts = []
    for old in state["parts"]:
        columns = old.names
        if not columns or len(set(columns)) < len(columns):
            places = Columns(old.source).places
            columns = [
                places[field, at]
                for field, within in old.runs
                for at in (range(field.width)[within] if isinstance(within, slice) else within)
            ]
        options = Options(columns=tuple(columns), **given)
        # Arrays describe themselves, whereas the readers of streams are made afresh.
        source = old.source if old.arrays else open_file(old.source.stamps[0].path, options)
        parts.append(Part(source, options))
    return parts, Options(**given)
