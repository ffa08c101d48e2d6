"""Progress: a bar on a terminal, plain lines in a log, or events for the caller's function."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

SECONDS_BETWEEN_LINES = 5.0


@dataclass(frozen=True)
class Event:
    """What a `progress` function receives. `message` is empty for a plain step."""

    phase: str
    done: int
    total: int | None
    seconds_left: float | None
    message: str = ""


ProgressOption = bool | Callable[[Event], object] | None

# The time that this process has spent on work that says nothing about the rest of a phase.
_paused_seconds = 0.0


@contextmanager
def pausing_estimates() -> Iterator[None]:
    """Leave the time of this block, such as compiling, out of all estimates of the time left."""
    global _paused_seconds
    started = time.perf_counter()
    try:
        yield
    finally:
        _paused_seconds += time.perf_counter() - started


class Progress:
    """Times the phases of one job and reports on them as the `progress` option asks."""

    def __init__(self, option: ProgressOption = None) -> None:
        self.seconds: dict[str, float] = {}
        self._listener = option if callable(option) else None
        self._prints = bool(option) and not callable(option)
        self._phase = ""

    def say(self, message: str) -> None:
        """Pass on a remark, such as an estimate or a choice made for the user."""
        if self._listener:
            self._listener(Event(self._phase, 0, None, None, message))
        elif self._prints:
            from tqdm import tqdm

            tqdm.write(message, file=sys.stderr)

    @contextmanager
    def phase(self, name: str, total: int | None = None) -> Iterator[Callable[..., None]]:
        """Time a phase, yielding a function to call with the amount done and any new total."""
        outer, self._phase = self._phase, name
        started, paused_before = time.perf_counter(), _paused_seconds
        try:
            with self._display(name, total) as show:

                def reach(done: int, total: int | None = total) -> None:
                    paused = _paused_seconds - paused_before
                    elapsed = max(time.perf_counter() - started - paused, 0)
                    left = elapsed * max(total - done, 0) / done if total and done else None
                    show(Event(name, done, total, left))

                reach(0)
                yield reach
        finally:
            elapsed = time.perf_counter() - started
            self.seconds[name] = self.seconds.get(name, 0.0) + elapsed
            if outer:  # each second is charged to the innermost phase only
                self.seconds[outer] = self.seconds.get(outer, 0.0) - elapsed
            self._phase = outer

    @contextmanager
    def _display(self, name: str, total: int | None) -> Iterator[Callable[[Event], object]]:
        if not self._prints:
            yield self._listener or (lambda event: None)
        elif sys.stderr.isatty():
            from tqdm import tqdm

            # The bar's own estimate of the time left would include compiling.
            with tqdm(desc=name, total=total, bar_format="{desc} {bar}", leave=False) as bar:

                def show(event: Event) -> None:
                    bar.total, bar.desc = event.total, _describe(event)
                    bar.update(event.done - bar.n)

                yield show
        else:
            yield _line_printer()


def _line_printer() -> Callable[[Event], None]:
    due = 0.0

    def show(event: Event) -> None:
        nonlocal due
        if time.monotonic() < due:
            return
        due = time.monotonic() + SECONDS_BETWEEN_LINES
        print(_describe(event), file=sys.stderr, flush=True)

    return show


def _describe(event: Event) -> str:
    if event.total and event.seconds_left is not None:
        return (
            f"{event.phase}: {event.done / event.total:.0%}, about {event.seconds_left:.0f} s left"
        )
    return f"{event.phase}: {event.done:,}" if event.done else event.phase
