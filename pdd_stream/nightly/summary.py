"""The night of a job with `model = "coreset"`, which merges the new rows into a running summary.

The summary stands for files that may since have been deleted. So the state keeps the entry of each
file that was merged, and the output folder its row hashes, to recognise whatever comes again. One
commit both names the new summary and adds its files, so a kill never counts a row twice.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from xxhash import xxh3_128

from pdd_stream._coreset import coreset
from pdd_stream.nightly.health import (
    check_deliveries,
    describe_file,
    explain_file,
    list_problem_files,
)
from pdd_stream.nightly.inputs import FileTracker
from pdd_stream.nightly.outputs import count_files
from pdd_stream.nightly.policy import Night, Outcome
from pdd_stream.nightly.reading import open_inputs, read_blocks
from pdd_stream.nightly.state import GOOD, InputFile, Summary, unpack_mask
from pdd_stream.runtime.cluster import connected
from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.files import changed_error, checksum_pieces
from pdd_stream.tables import TableReader
from pdd_stream.tables.ids import coded, spelling
from pdd_stream.tables.source import Field
from pdd_stream.training.options import count_for
from pdd_stream.training.passes import usable_rows

HASH_BYTES = 8


def summarise_night(night: Night) -> Outcome:
    """Take in the new files, and publish a coreset of all the rows so far."""
    files, record, state = night.files, night.record, night.state
    last = _restore_summary(night)
    if last is None and not files.present:
        raise files.no_inputs_error()
    before = (dict(state.files), state.reading)
    files.scan(None)
    record.health = check_deliveries(files)
    record.new_files = [describe_file(night, name) for name in files.new]
    bad, _ = list_problem_files(night, is_strict=False)

    merged = {entry.fingerprint() for entry in state.merged_files}
    names = [
        name
        for name in files.with_status(reversed(files.present), GOOD)
        if state.files[name].fingerprint() not in merged and name not in files.unsettled
    ]
    status, message = (
        _merge(night, names, last) if names else ("unchanged", "There is nothing new.")
    )
    if (state.files, state.reading) != before or names:
        night.commit()
        files.delete_old_hashes()
    if status == "published":
        _restore_summary(night, quietly=True)
        night.folder.keep_last("coresets", night.job.keep)
    if bad or record.health:
        status = "bad_file" if bad else "unhealthy"
    return status, " ".join([*(explain_file(night, name) for name in bad), *record.health, message])


def _restore_summary(night: Night, quietly: bool = False) -> Path | None:
    """Publish the summary that the state names, have files read as it is, and return its path."""
    from pdd_stream.tables.originals import find_weight_name

    folder, summary = night.folder, night.state.summary
    if summary is None:
        if folder.coreset.exists():
            raise InputError(
                f"The state does not know {folder.coreset}, whose rows may exist nowhere else; "
                f"restore {folder.state}, or move the summary away to start again."
            )
        return None
    path = folder.run_file("coresets", summary.run)
    try:
        night.files.weights = find_weight_name(path)
        table = open_inputs(night.job, [str(path)], None, weights=night.files.weights)
    except InputError as error:
        raise InputError(
            f"The current summary cannot be read with the job's keys: {error} If it is damaged, "
            f"restore it from {folder.coreset}."
        ) from error
    folder.publish(path, folder.coreset, quietly)
    # A column that has been blank so far may turn out to hold numbers or text.
    blank = _name_columns(table, lambda field: field.blank)
    asked = {*(table.options.columns or ()), *table.options.categories}
    unused = {*summary.side_columns, *blank} & {*table.spec.columns, *table.spec.categories} - asked
    exclude = (*table.options.exclude, *sorted(unused, key=str))
    night.files.spec = table.reopened(replace(table.options, exclude=exclude)).spec
    return path


def _name_columns(table: TableReader, test: Callable[[Field], bool]) -> set[str]:
    fields = (field for shard in table.shards for field in shard.source.fields if test(field))
    return {name for field in fields for name in field.names or ()}


def _merge(night: Night, names: list[str], last: Path | None) -> Outcome:
    """Write the next summary, and note it in the state, which is not yet committed."""
    job, files, state, record = night.job, night.files, night.state, night.record
    run, entries = night.begin(), files.entries(names)
    mask = np.concatenate(_find_fresh_rows(files, state.merged_files, entries))
    summary = state.summary or Summary(run=run, rows=0, total=0, files=[])
    paths = ([] if last is None else [str(last)]) + files.paths(names)
    all_rows = np.concatenate([np.ones(summary.rows, bool), mask])
    table = open_inputs(job, paths, files.spec, all_rows, bad_rows="skip", weights=files.weights)
    n_fresh = sum(
        len(usable_rows(block))
        for block in read_blocks(job, files.open(names, mask, bad_rows="skip"))
    )
    if not n_fresh:
        summary.files += entries
        return "scored", "The rows of the new files were all delivered before."

    record.training, record.training_files = "coreset", files.paths(names)
    record.say(f"merging {n_fresh:,} new rows of {count_files(names)}")
    settings = dict(job.settings)
    if isinstance(settings["size"], dict):
        # The rows of some values may be yet to come.
        present = {
            name
            for block in read_blocks(job, table)
            if block.by is not None
            for name in coded(block.by[usable_rows(block)])[0]
        }
        sizes = settings["size"].items()
        settings["size"] = {name: size for name, size in sizes if spelling(name) in present}
    else:
        # A share is of all the rows so far, and not of the few that now stand for them.
        settings["size"] = count_for(settings["size"], summary.total + n_fresh)
    side_columns = _name_columns(table, lambda field: field.side).union(summary.side_columns)
    with connected(job.scheduler) as client:
        positions, weights = coreset(
            table,
            output=night.folder.run_file("coresets", run),
            client=client,
            progress=record.progress,
            **settings,
            **job.resources,
        )
    for name, entry in zip(names, entries, strict=True):
        if not files.is_unchanged(entry):
            raise changed_error(files.path(name))
    total = round(weights.sum())
    if files.weights and total != summary.total + n_fresh:
        raise InputError(
            f"The new rows weigh {total - summary.total:,}, but there are {n_fresh:,}. If a new "
            f"file has a column {files.weights!r}, as the summary does, rename that column."
        )
    state.summary = Summary(
        run=run,
        rows=len(positions),
        total=total,
        files=summary.files + entries,
        side_columns=sorted(side_columns),
    )
    return (
        "published",
        f"{night.folder.coreset} has {len(positions):,} rows that stand for {total:,}.",
    )


def _find_fresh_rows(
    files: FileTracker, merged: list[InputFile], entries: list[InputFile]
) -> list[np.ndarray]:
    """Return for each new file the mask of its rows that no earlier one has."""
    if "index" in files.job.reading:
        # Ids other than times do not say which files could overlap.
        has_times = any(stats.spans for entry in entries for stats in entry.groups.values())
        copies = files.find_copies(merged + entries, only_overlapping=has_times)
        return [copies.learnable(entry) for entry in entries]

    # Rows without ids may be equal by chance. They count as the same only if a file starts as
    # others do, as when it has grown, was saved again, or was joined of several.
    starting_with: defaultdict[bytes, list[Path]] = defaultdict(list)
    masks = []
    for number, entry in enumerate(merged + entries):
        path, n_repeated = files.find_hashes(entry), 0
        if path is not None:
            if number >= len(merged):
                n_repeated = _count_repeated_rows(path, starting_with)
            starting_with[_read_hash(path, 0)].append(path)
        if number >= len(merged):
            masks.append(~unpack_mask(entry.bad_bits, entry.rows))
            masks[-1][:n_repeated] = False
    return masks


def _count_repeated_rows(path: Path, starting_with: Mapping[bytes, list[Path]]) -> int:
    """Return how many rows at the start of a file of hashes repeat earlier files, each once."""
    done, used = 0, set[Path]()
    while True:
        similar = set(starting_with.get(_read_hash(path, done), ())) - used
        shared = {old: _count_shared_rows(path, done, old) for old in similar}
        if not any(shared.values()):
            return done
        done += max(shared.values())
        used |= {old for old, count in shared.items() if count}


def _read_hash(path: Path, row: int) -> bytes:
    with path.open("rb") as file:
        file.seek(HASH_BYTES * row)
        return file.read(HASH_BYTES)


def _count_shared_rows(new: Path, start: int, old: Path) -> int:
    """Count the rows of `old` if `new` has them at `start`, or of `new` if `old` begins so."""
    size = old.stat().st_size if start else min(new.stat().st_size, old.stat().st_size)
    with new.open("rb") as file, old.open("rb") as other:
        file.seek(HASH_BYTES * start)
        is_same = len({checksum_pieces(own, xxh3_128(), size) for own in (file, other)}) == 1
    return size // HASH_BYTES if is_same else 0
