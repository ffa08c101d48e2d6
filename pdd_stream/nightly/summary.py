"""The policy of a job with `model = "coreset"`: merge the new rows into a running summary.

The summary stands for files that may since have been deleted. So the state keeps the entry of each
file that was merged, and the output folder its row hashes, to recognise whatever comes again. One
commit both names the new summary and adds its files, so a kill never counts a row twice.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from pdd_stream._coreset import coreset
from pdd_stream.model.fitted import Fitted
from pdd_stream.nightly.outputs import count_files, replace_with_copy
from pdd_stream.nightly.policy import NOTHING_NEW, Outcome, Policy
from pdd_stream.nightly.reading import open_inputs, read_blocks
from pdd_stream.nightly.repeats import count_repeated_starts
from pdd_stream.nightly.state import InputFile, Summary, unpack_mask
from pdd_stream.runtime.cluster import connected
from pdd_stream.runtime.errors import InputError
from pdd_stream.tables import TableReader
from pdd_stream.tables.blocks import usable_mask
from pdd_stream.tables.ids import factorize, spell_id
from pdd_stream.tables.source import Field
from pdd_stream.training.options import count_for


class SummaryPolicy(Policy):
    """See `Policy` for what each public method does."""

    def restore(self) -> None:
        """Also have the files read with the summary's columns."""
        from pdd_stream.tables.originals import find_weight_name

        folder, files, summary = self.folder, self.files, self.state.summary
        if summary is None:
            if folder.coreset.exists():
                raise InputError(
                    f"The state does not know {folder.coreset}, whose rows may exist nowhere else; "
                    f"restore {folder.state}, or move the summary away to start again."
                )
            return
        path = folder.run_file("coresets", summary.run)
        try:
            files.weights = find_weight_name(path)
            table = open_inputs(self.job, [str(path)], None, weights=files.weights)
        except InputError as error:
            raise InputError(
                f"The current summary cannot be read with the job's keys: {error} If it is "
                f"damaged, restore it from {folder.coreset}."
            ) from error
        folder.restore(folder.coreset, path)
        self.needs_inputs = False
        # A column that has been blank so far may turn out to hold numbers or text.
        unused = {*summary.side_columns, *_name_columns(table, lambda field: field.blank)}
        unused &= {*table.spec.columns, *table.spec.categories}
        unused -= {*(table.options.columns or ()), *table.options.categories}
        exclude = (*table.options.exclude, *sorted(unused, key=str))
        files.spec = table.reopened(replace(table.options, exclude=exclude)).spec

    def learn(self, current: Fitted | None) -> Outcome:
        job, files, state, record = self.job, self.files, self.state, self.record
        merged = {entry.fingerprint() for entry in state.merged_files}
        names = [
            name
            for name in files.good(reversed(files.present))
            if state.files[name].fingerprint() not in merged and name not in files.unsettled
        ]
        if not names:
            return NOTHING_NEW

        # The table to merge has the rows of the last summary, and then the new ones.
        run, entries = self.night.begin(), files.entries(names)
        last = state.summary or Summary(run=run, rows=0, total=0, files=[])
        paths = [str(self.folder.run_file("coresets", last.run))] if state.summary else []
        paths += files.paths(names)
        mask = np.concatenate([np.ones(last.rows, bool), *self._find_new_rows(entries)])
        table = open_inputs(job, paths, files.spec, mask, bad_rows="skip", weights=files.weights)
        n_new, settings = self._choose_settings(table, last)
        if not n_new:
            last.files += entries
            self.night.commit()
            return "scored", "The rows of the new files were all delivered before."

        record.training, record.training_files = "coreset", list(map(self.folder.path_of, names))
        record.say(f"merging {n_new:,} new rows of {count_files(names)}")
        path = self.folder.run_file("coresets", run)
        side_columns = sorted({*last.side_columns, *_name_columns(table, lambda field: field.side)})
        with connected(job.scheduler) as client:
            positions, weights = coreset(
                table, output=path, client=client, progress=record.progress, **settings
            )
        files.check_unchanged(names)
        rows, total = len(positions), round(weights.sum())
        if files.weights and total != last.total + n_new:
            raise InputError(
                f"The new rows weigh {total - last.total:,}, but there are {n_new:,}. If a new "
                f"file has a column {files.weights!r}, as the summary does, rename that column."
            )

        state.summary = Summary(
            run=run, rows=rows, total=total, files=last.files + entries, side_columns=side_columns
        )
        self.night.commit()
        replace_with_copy(self.folder.coreset, path)
        self.folder.keep_last("coresets", job.keep)
        return "published", f"{self.folder.coreset} has {rows:,} rows that stand for {total:,}."

    def _find_new_rows(self, entries: list[InputFile]) -> list[np.ndarray]:
        """Return for each file the mask of its rows that are sound, and in no earlier file."""
        merged = self.state.merged_files
        if "index" in self.job.reading:
            # Ids other than times do not say which files could overlap.
            has_times = any(entry.spans for entry in entries)
            repeats = self.files.find_repeats(merged + entries, only_overlapping=has_times)
            return list(map(repeats.learnable, entries))
        masks = [~unpack_mask(entry.bad_bits, entry.rows) for entry in entries]
        paths = list(map(self.files.find_hashes, merged + entries))
        for mask, count in zip(masks, count_repeated_starts(paths, len(merged)), strict=True):
            mask[:count] = False
        return masks

    def _choose_settings(self, table: TableReader, last: Summary) -> tuple[int, dict[str, Any]]:
        """Return the number of new rows in the table to merge, and the options for `coreset`."""
        size, n_new, values = self.job.settings["size"], 0, set()
        for block in read_blocks(self.job, table):
            rows = np.flatnonzero(usable_mask(block))
            n_new += int(np.count_nonzero(block.start + rows >= last.rows))
            if isinstance(size, dict) and block.by is not None:
                values.update(factorize(block.by[rows])[0])
        if isinstance(size, dict):
            # The rows of some values may be yet to come.
            size = {value: count for value, count in size.items() if spell_id(value) in values}
        else:
            # A share is of all the rows so far, and not of the few that now stand for them.
            size = count_for(size, last.total + n_new)
        return n_new, self.job.settings | self.job.resources | {"size": size}


def _name_columns(table: TableReader, test: Callable[[Field], bool]) -> set[str]:
    fields = (field for shard in table.shards for field in shard.source.fields if test(field))
    return {name for field in fields for name in field.names or ()}
