"""Reading the plain values out of a pickle without running it.

pandas keeps column names in pickled attributes. Here the opcodes are only listed, and those that
build numbers, text and containers are followed. Nothing is imported or called: any other object
becomes an `Opaque`.
"""

import pickletools
from typing import Any

CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
EMPTY = {"EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_TUPLE": tuple}
TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


class Opaque:
    """Stands where the pickle would have made an object; `state` is what it would be given."""

    state: Any = None


def literals(pickled: bytes) -> Any:
    """Return the value in a pickle, raising ValueError if it is malformed."""
    try:
        return _follow(pickled)
    except (IndexError, KeyError, TypeError, AttributeError) as error:
        raise ValueError("malformed pickle") from error


def _follow(pickled: bytes) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def popped(start: int) -> list[Any]:
        items = stack[start:]
        del stack[start:]
        return items

    for opcode, argument, _ in pickletools.genops(pickled):
        name = opcode.name
        if name == "STOP":
            break
        if name == "MARK":
            marks.append(len(stack))
        elif name.endswith(("PUT", "MEMOIZE")):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name.endswith("GET"):
            stack.append(memo[argument])
        elif name in CONSTANTS:
            stack.append(CONSTANTS[name])
        elif name in EMPTY:
            stack.append(EMPTY[name]())
        elif name in TUPLES or name == "TUPLE":
            stack.append(tuple(popped(-TUPLES[name] if name in TUPLES else marks.pop())))
        elif name in ("LIST", "DICT"):
            items = popped(marks.pop())
            stack.append(items if name == "LIST" else _pairs(items))
        elif name in ("APPEND", "APPENDS"):
            items = popped(-1 if name == "APPEND" else marks.pop())
            if isinstance(stack[-1], list):
                stack[-1].extend(items)
        elif name in ("SETITEM", "SETITEMS"):
            items = popped(-2 if name == "SETITEM" else marks.pop())
            if isinstance(stack[-1], dict):
                stack[-1].update(_pairs(items))
        elif name == "BUILD":
            state = stack.pop()
            stack[-1].state = state
        elif any(kind in name for kind in ("INT", "LONG", "FLOAT", "STRING", "UNICODE", "BYTE")):
            stack.append(argument)
        else:
            taken = opcode.stack_before
            if pickletools.markobject in taken:
                popped(marks.pop() - taken.index(pickletools.markobject))
            else:
                popped(len(stack) - len(taken))
            stack.extend(Opaque() for _ in opcode.stack_after)
    return stack[-1]


def _pairs(items: list[Any]) -> dict[Any, Any]:
    return dict(zip(items[::2], items[1::2], strict=True))
