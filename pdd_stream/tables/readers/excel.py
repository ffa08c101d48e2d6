"""A sheet of an Excel workbook, streamed as CSV text so that its layout is found the same way."""

import csv
import io
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from pdd_stream.runtime.errors import InputError, listing, optional_module, refusing_damage
from pdd_stream.runtime.paths import absolute, open_binary
from pdd_stream.tables.readers.csv import CsvSource
from pdd_stream.tables.spec import ReadSpec

# The texts of a workbook are loaded whole on opening, which comes before any budget is known.
MAX_TEXT_BYTES = 100 * 10**6


@contextmanager
def _open_workbook(path: str) -> Iterator[Any]:
    load = optional_module("openpyxl", "excel", f"Reading {path}").load_workbook
    with (
        refusing_damage(path),
        open_binary(path) as file,
        closing(load(file, read_only=True, data_only=True)) as book,
    ):
        yield book


def open_sheet(path: str, options: ReadSpec) -> CsvSource:
    """Open the sheet that `dataset` names, or else the first that is not empty."""
    with open_binary(path) as file, zipfile.ZipFile(file) as archive:
        texts = sum(part.file_size for part in archive.infolist() if "sharedStr" in part.filename)
    if texts > MAX_TEXT_BYTES:
        raise InputError(f"{path} holds over 100MB of text; save the sheet as CSV.")
    with _open_workbook(path) as book:
        names = [sheet.title for sheet in book.worksheets if any(map(any, sheet.values))]
        name = options.dataset or (names or book.sheetnames)[0]
        if name not in book.sheetnames:
            raise InputError(f"{path} has no sheet {name!r}; choose one of {listing(names)}.")
    text = partial(_read_sheet, absolute(path), name)
    # A cell that is formatted but empty widens the sheet.
    source = CsvSource(path, replace(options, delimiter=","), text, is_padded=True)
    source.kind, source.dataset = "Excel sheet", name
    source.held_bytes += 4 * texts
    if len(names) > 1 and not options.dataset:
        note = f"The first sheet of {path} was read; set dataset to choose from {listing(names)}."
        source.notes = [*source.notes, note]
    return source


def _read_sheet(path: str, name: str, size: int, max_line: int) -> Iterator[str]:
    with _open_workbook(path) as book:
        sheet, text = book[name], io.StringIO(newline=None)
        # The size that a sheet declares may be too small, or missing.
        width = sheet.max_column or 0
        sheet.reset_dimensions()
        for row in sheet.values:
            width = max(width, len(row))
            csv.writer(text).writerow([*row, *[None] * (width - len(row))])
            if text.tell() > size:
                yield text.getvalue()
                text = io.StringIO(newline=None)
        yield text.getvalue()
