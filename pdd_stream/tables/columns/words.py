"""Telling numbers from words in text, so that one stray word never costs a column."""

import re

MISSING = ("", "na", "n/a", "nan", "-nan", "null", "none", "#n/a", "<na>", "?")
# Unicode's non-characters stand for damage, which is a fault only in a cell that is used.
UNREADABLE, STRAY_QUOTE = "\uffff", "\ufffe"

# Wide on purpose: what a person would call a number, whether or not it can be read as it stands.
NUMBER = (
    "(?i)^(?:[-+−(='\"$€£¥ \u00a0]*"
    "(?:(?:\\d{1,3}(?:[.,'\u2019_ \u00a0\u202f]\\d{3})+|\\d+)(?:[.,]\\d*)?|[.,]\\d+)"
    '(?:[ed][-+]?\\d+)?[-%)"$€£¥ \u00a0\u202f]*|[-+]?inf(?:inity)?|true|false)$'
)
# An IP address, which would pass for billions with points between the thousands.
ADDRESS = r"^\d{1,3}(?:\.(?:1\d\d|2[0-5]\d)){3}$"
_NUMBER = re.compile(f"(?!{ADDRESS}){NUMBER.removeprefix('(?i)')}", re.IGNORECASE)


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.strip()) is not None


def is_word(cell: str) -> bool:
    return not (is_missing(cell) or is_number(cell))


def doubt_about(cells: list[str], name: str | int, label: str) -> str | None:
    """Return an error message if a text column looks like numbers spoilt by a word."""
    words = list(filter(is_word, cells))
    if not words or len(words) > sum(map(is_number, cells)):
        return None
    return (
        f"Column {name!r} of {label} is text because it holds {words[0]!r} among its numbers; "
        "repair it, or name it in exclude or index."
    )
