"""Opening a job's files, all with the same columns whatever a few of them have gained."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from warnings import catch_warnings

import numpy as np

from pdd_stream.nightly.config import Job
from pdd_stream.nightly.outputs.folder import Folder
from pdd_stream.runtime.errors import warn
from pdd_stream.tables import Recipe, Table
from pdd_stream.tables.opening import build_table
from pdd_stream.tables.options import parse_options


@dataclass(frozen=True)
class Opener:
    """Opens inputs by their names in the state. Without a `recipe` they choose the columns."""

    job: Job
    recipe: Recipe | None = None

    def open(
        self, names: Iterable[str], mask: np.ndarray | None = None, label: str | None = None
    ) -> Table:
        options, _ = parse_options(label=label, **self.job.reading)
        options = replace(options, mixed=self.job.model == "fit")
        if (recipe := self.recipe) is not None:
            if recipe.names is not None:
                # The recipe names its columns, so a file need not have those that are excluded.
                named = [one for one in options.exclude if isinstance(one, str)]
                recipe = replace(recipe, left_out=tuple(dict.fromkeys([*recipe.left_out, *named])))
                options = replace(options, exclude=())
            options = options.following(recipe)
        return build_table(list(map(Folder(self.job.output).path_of, names)), options, mask)

    def announced(self, name: str) -> Table:
        """Open one file, and pass on what there is to say about it."""
        table = self.open([name])
        for note in table.notes:
            warn(note)
        return table

    def chosen_from(self, names: list[str]) -> "Opener":
        """Choose the columns afresh from some files, newest first; keep them if that fails."""
        if table := self._tried(sorted(names)):
            return self._like(table)
        if self.recipe is not None:
            return self
        newest, oldest = (
            next(filter(None, (self._tried([name]) for name in order)), None)
            for order in (names, names[::-1])
        )
        if newest is None or oldest is None:
            return self
        # A column that only the later files have cannot be learned yet.
        gained = {*oldest.recipe.columns} < {*newest.recipe.columns}
        return self._like(oldest if gained else newest)

    def _like(self, table: Table) -> "Opener":
        for note in table.notes:
            warn(note)
        return replace(self, recipe=table.recipe)

    def _tried(self, names: list[str]) -> Table | None:
        # A damaged file can make its format's library raise anything. Reading it will say why.
        with suppress(Exception), catch_warnings(action="ignore"):
            table = Opener(self.job).open(names)
            return table if table.known_rows != 0 else None
        return None
