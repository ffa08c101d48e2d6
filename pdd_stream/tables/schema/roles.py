"""The one place that decides what a column is."""

import re
from collections.abc import Sequence

from pdd_stream.tables.columns.fields import OTHER, Pick, Role, Source
from pdd_stream.tables.columns.values import number_of
from pdd_stream.tables.columns.words import is_missing
from pdd_stream.tables.options import Options
from pdd_stream.tables.recipe import Column

# What pandas calls its row numbers once they have been through a file.
_ROW_NUMBERS = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DAY = rf"""\d{{4}}([-/.])\d\d?[-/.]\d\d? | \d\d?([-/.])\d\d?[-/.]\d{{4}} | \d\d?[-/]\d\d?[-/]\d\d
    | \d\d\.\d\d\.\d\d | \d\d?[-\s]{_MONTH}[-\s]\d{{2,4}} | {_MONTH}\s\d\d?,?\s\d{{4}}"""
_CLOCK = r"\d\d?:\d\d(:\d\d([.,]\d+)?)? \s*([ap]m|z|[a-z]{2,3}[tc]|[-+]\d\d(:?\d\d)?)?"
_SPAN = rf"(19|20)\d\d-(0\d|1[012]) | -?\d+\sdays?(,?\s\+?{_CLOCK})?"
_TIME = re.compile(
    rf"({_DAY}) ([t\s]\s*{_CLOCK})? | {_CLOCK} | {_SPAN}", re.VERBOSE | re.IGNORECASE
)


def role_of(source: Source, pick: Pick, options: Options) -> Role:
    """Say what a column is, from its type, its format's hint, its name and its first cells."""
    field, at = pick
    name = field.names[at] if field.names else ""
    if field.dtype == OTHER or field.dtype.kind in "Mm":
        return Role.OTHER if field.dtype == OTHER else Role.TIME
    if _ROW_NUMBERS.fullmatch(name):
        return Role.ROW_NUMBER
    if field.blank:
        # Only fit can use a column without values.
        usual = None if options.mixed and field.hint is Role.OTHER else field.hint
        return options.roles.get(name, usual or Role.NUMBER)
    if field.numeric or field.hint not in (None, Role.CATEGORY):
        return field.hint or Role.NUMBER
    cells = [cell.strip() for cell in source.sample(field) if not is_missing(cell)]
    if 2 * sum(_TIME.fullmatch(cell) is not None for cell in cells) > len(cells):
        return Role.TIME
    words = {cell for cell in cells if number_of(cell) is None}
    # A column of numbers that was stored as text for the sake of a declared filler.
    spoilt = words and words != set(cells) and words <= set(options.filler_words)
    return field.hint or (Role.NUMBER if spoilt else Role.TEXT)


def roles_in(shards: Sequence[Source], options: Options) -> dict[Column, Role]:
    """Return the role of each named column in the first shard where it is not blank."""
    roles: dict[Column, Role] = {}
    for shard in shards:
        for field in (field for field in shard.fields if not field.blank):
            for at, name in enumerate(field.names or ()):
                if name not in roles:
                    roles[name] = role_of(shard, (field, at), options)
    return roles
