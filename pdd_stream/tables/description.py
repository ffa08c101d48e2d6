"""What a data file holds, and how it would be read."""

from typing import Any

from pdd_stream.tables.opening import open_table


def describe(path: Any, **options: Any) -> dict[str, Any]:
    table = open_table(path, **options)
    return {"path": str(path), "rows": table.shape[0], "columns": table.width}
