"""An extension for the manual's site, which gives each parameter of a docstring its own entry.

NumPy's style lets several parameters share one entry, as in "memory, threads, progress". Griffe
would show the type and the default of the first for all of them.
"""

import re

import griffe

SHARED_ENTRY = re.compile(r"^(\w+(?:, \w+)+)\n((?:    .*\n?)+)", re.MULTILINE)


def split_entry(entry):
    names, description = entry.groups()
    return "".join(f"{name}\n{description.rstrip()}\n" for name in names.split(", "))


class SplitParameters(griffe.Extension):
    def on_function_instance(self, *, func, **_):
        if func.docstring:
            func.docstring.value = SHARED_ENTRY.sub(split_entry, func.docstring.value)
