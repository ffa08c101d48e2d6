"""Telling numbers from words in text, so that one stray word never costs a column."""

import re
from collections.abc import Iterable

MISSING = ("", "na", "n/a", "nan", "-nan", "null", "none", "#n/a", "<na>", "?")

# Wide on purpose: what a person would call a number, whether or not it can be read as it stands.
NUMBER = (
    "(?i)^(?:[-+−(='\"$€£¥ \u00a0]*"
    "(?:(?:\\d{1,3}(?:[.,'\u2019_ \u00a0\u202f]\\d{3})+|\\d+)(?:[.,]\\d*)?|[.,]\\d+)"
    '(?:[ed][-+]?\\d+)?[-%)"$€£¥ \u00a0\u202f]*|[-+]?inf(?:inity)?|true|false)$'
)
_NUMBER = re.compile(NUMBER)


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.strip()) is not None


def is_word(cell: str) -> bool:
    return not (is_missing(cell) or is_number(cell))


def mostly_numbers(cells: Iterable[str]) -> bool:
    """Whether numbers are at least half of what is there; true of an empty column too."""
    return sum(1 if is_number(cell) else -1 for cell in cells if not is_missing(cell)) >= 0


def doubt_about(cells: list[str], name: str | int, label: str) -> str | None:
    """Return an error message if a text column looks like numbers spoilt by a word."""
    word = next(filter(is_word, cells), None)
    if word is None or not mostly_numbers(cells):
        return None
    return (
        f"Column {name!r} of {label} is text because it holds {word!r} among its numbers; "
        "repair it, or name it in exclude or index."
    )
