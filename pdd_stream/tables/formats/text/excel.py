"""A sheet of an Excel workbook, streamed as CSV text so that its layout is found the same way."""

import csv
import io
import os
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from pdd_stream.runtime.errors import InputError, listing, optional_module, refusing_damage
from pdd_stream.tables.formats.text.delimited import Csv
from pdd_stream.tables.options import Options

# The texts of a workbook are loaded whole on opening, which comes before any budget is known.
MOST_TEXT = 100 * 10**6


@contextmanager
def _workbook(path: str) -> Iterator[Any]:
    load = optional_module("openpyxl", "excel", f"Reading {path}").load_workbook
    with (
        refusing_damage(path),
        open(path, "rb") as file,
        closing(load(file, read_only=True, data_only=True)) as book,
    ):
        yield book


def open_sheet(path: str, options: Options) -> Csv:
    with zipfile.ZipFile(path) as archive:
        texts = sum(one.file_size for one in archive.infolist() if "sharedStr" in one.filename)
    if texts > MOST_TEXT:
        raise InputError(f"{path} holds over 100MB of text; save the sheet as CSV.")
    with _workbook(path) as book:
        names = [sheet.title for sheet in book.worksheets if any(map(any, sheet.values))]
        name = options.dataset or (names or book.sheetnames)[0]
        if name not in book.sheetnames:
            raise InputError(f"{path} has no sheet {name!r}; choose one of {listing(names)}.")
    text = partial(_text, os.path.abspath(path), name)
    source = Csv(path, replace(options, delimiter=","), text)
    source.kind, source.dataset, source.held = "Excel sheet", name, source.held + 4 * texts
    if len(names) > 1 and not options.dataset:
        note = f"The first sheet of {path} was read; set dataset to choose from {listing(names)}."
        source.layout.notes.append(note)
    return source


def _text(path: str, name: str, size: int, longest: int) -> Iterator[str]:
    with _workbook(path) as book:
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
