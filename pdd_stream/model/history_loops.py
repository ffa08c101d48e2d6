"""The compiled loops that carry each group's past from row to row.

Each takes one row after another, so no digit depends on how the rows were cut into blocks. They
visit the rows in `order`, and leave those with slot -1 alone.
"""

import math

import numpy as np

from pdd_stream.kernels.jit import inline, kernel
from pdd_stream.model.features import (
    ACTIVITY,
    AGE,
    BEFORE,
    IS_REPEAT,
    LEVEL,
    MAX_SCALED_VALUE,
    MOVE,
    NUMBER,
    REPEATS_LAST,
    REPEATS_OLDER,
    RUN,
    TIME_PASSED,
)

# What is kept of a history's clock, before the values of its latest row.
LATEST_TIME, LENGTH, ODD_STEPS, GROUP_ROWS, LATEST_VALUES = range(5)
# What is kept of each column beside LEVEL, BEFORE, MOVE and RUN.
LAST_VALUE, LAST_SIGNAL, SIGNALS, ABSENCES = 0, 5, 6, 7
# What is kept of each recent row, by which it is known if it comes again.
SLOT, TIME, CHECKSUM = range(3)

# A history outlasts a few lost rows: so many odd steps in a row, each up to so many usual ones.
MAX_ODD_STEPS, MAX_LOST_STEPS = 2, 3
# A value from before this many blank cells is too old to measure a move from.
MAX_ABSENCES = 16
# A mean that decays to 0 is rounded to it from here, because subnormal numbers are slow.
TINY = 1e-290
# A tenth of the usual movement counts as still, which keeps the logarithm finite.
STILL = 0.1
# Usual values lie within this many scales of the centre. A return from beyond them is no surprise,
# or the end of a fault would look like another one, in the opposite direction.
USUAL_REACH = 2
MAX_VIEW = 1e100


@kernel
def follow_clock(
    limits: np.ndarray,
    clocks: np.ndarray,
    recent: np.ndarray,
    n_recent: int,
    values: np.ndarray,
    times: np.ndarray,
    order: np.ndarray,
    slots: np.ndarray,
    steps: np.ndarray,
) -> int:
    """Fill `steps` (rows, 4) with each row's place in its history, and move `slots` to that.

    A group has two slots. The even one holds its history, and the odd one that of its late rows,
    so that rows which come again, or a clock that is put back, disturb nothing. `limits` are the
    shortest, usual and longest step. If they are NaN, every row follows the one before it.

    `recent` is a ring of the latest rows that came in time. `n_recent` rows have been written to
    it, and the new count is returned.
    """
    shortest, usual, longest = limits[0], limits[1], limits[2]
    width, has_clock = len(clocks[0]) - LATEST_VALUES, usual == usual
    earliest = np.nan  # of the recent rows, which is looked up once a row is late
    for row in order:
        slot, time = slots[row], times[row]
        if slot < 0:
            continue
        main = clocks[slot]
        if _is_unscorable(values[row], width):
            # It joins no history, but has its place among the group's alarms.
            main[GROUP_ROWS] += 1
            steps[row, NUMBER], slots[row] = main[GROUP_ROWS], -1
            continue
        clock, passed, repeats_older = main, time - main[LATEST_TIME], False
        is_repeat = has_clock and passed == 0 and _has_values(main, values[row])
        is_late = passed < 0 or (passed == 0 and shortest > 0) or time != time
        if has_clock and is_late and not is_repeat:
            slots[row] += 1
            clock = clocks[slots[row]]
            passed = time - clock[LATEST_TIME]
            is_repeat = passed == 0 and _has_values(clock, values[row])
            if earliest != earliest:
                earliest = _find_earliest(recent[:n_recent])
            if time >= earliest:
                checksum = _sum_values(values[row], width)
                repeats_older = _is_recent(recent[:n_recent], slot, time, checksum)
        elif has_clock and not is_repeat and len(recent):
            entry = recent[n_recent % len(recent)]
            entry[SLOT], entry[TIME], entry[CHECKSUM] = slot, time, _sum_values(values[row], width)
            n_recent, earliest = n_recent + 1, time if time < earliest else earliest
        if not is_repeat:
            is_regular = shortest <= passed <= longest or not has_clock
            clock[ODD_STEPS] = 0 if is_regular else clock[ODD_STEPS] + 1
            is_brief = clock[ODD_STEPS] <= MAX_ODD_STEPS and 0 < passed <= MAX_LOST_STEPS * longest
            clock[LENGTH] = clock[LENGTH] + 1 if is_regular or is_brief else 1
            clock[LATEST_TIME] = time
            main[GROUP_ROWS] += 0 if repeats_older else 1
            for column in range(width):
                clock[LATEST_VALUES + column] = values[row, column]
        steps[row, AGE], steps[row, NUMBER] = clock[LENGTH] - 1, main[GROUP_ROWS]
        steps[row, IS_REPEAT] = REPEATS_LAST if is_repeat else REPEATS_OLDER * repeats_older
        steps[row, TIME_PASSED] = passed / usual if shortest > 0 else 1.0
    return n_recent


@inline
def _is_unscorable(values: np.ndarray, width: int) -> bool:
    found = False
    for column in range(width):
        found |= abs(values[column]) > MAX_SCALED_VALUE
    return found


@inline
def _sum_values(values: np.ndarray, width: int) -> float:
    """Return a checksum that tells apart the rows of one group and one time."""
    total = 0.0
    for column in range(width):
        value = values[column]
        total += (column + math.pi) * (value if value == value else math.e)
    return total


@inline
def _find_earliest(recent: np.ndarray) -> float:
    earliest = np.inf
    for entry in range(len(recent)):
        earliest = min(earliest, recent[entry, TIME])
    return earliest


@inline
def _is_recent(recent: np.ndarray, slot: int, time: float, checksum: float) -> bool:
    found = False
    for entry in range(len(recent)):
        if recent[entry, TIME] == time:
            found |= recent[entry, SLOT] == slot and recent[entry, CHECKSUM] == checksum
    return found


@inline
def _has_values(clock: np.ndarray, values: np.ndarray) -> bool:
    for column in range(len(clock) - LATEST_VALUES):
        old, new = clock[LATEST_VALUES + column], values[column]
        if old != new and (old == old or new == new):
            return False
    return clock[LENGTH] > 0


@kernel
def roll(
    rings: np.ndarray, order: np.ndarray, slots: np.ndarray, steps: np.ndarray, raw: np.ndarray
) -> None:
    """Write each column's mean and deviation over a window into `raw`, and how full that is.

    `rings` is (slots, window, width). Every window is summed afresh from its oldest row, so a huge
    value long past leaves no trace.
    """
    _, window, width = rings.shape
    for row in order:
        if slots[row] < 0:
            continue
        ring, age = rings[slots[row]], int(steps[row, AGE])
        raw[row, 3 * width] = min(age / (window - 1), 1.0)
        oldest = max(age + 1 - window, 0)
        for column in range(width):
            ring[age % window, column] = raw[row, column]
            mean = squares = present = 0.0
            place = oldest % window
            for _ in range(oldest, age + 1):
                value = ring[place, column]
                place = place + 1 if place + 1 < window else 0
                if value == value:
                    present += 1.0
                    step = value - mean
                    mean += step / present
                    squares += step * (value - mean)
            raw[row, width + column] = mean if present else np.nan
            raw[row, 2 * width + column] = np.sqrt(squares / present)


@kernel
def smooth(
    states: np.ndarray,
    level_rows: float,
    move_rows: float,
    counters: np.ndarray,
    max_moves: np.ndarray,
    order: np.ndarray,
    slots: np.ndarray,
    steps: np.ndarray,
    raw: np.ndarray,
) -> None:
    """Write the running means of each column into `raw`. `states` is (slots, width, 8)."""
    width = len(counters)
    for row in order:
        for feature in range(TIME_PASSED):
            raw[row, (RUN + 1) * width + feature] = steps[row, feature]
        if slots[row] < 0:
            continue
        age, is_repeat = steps[row, AGE], steps[row, IS_REPEAT] == REPEATS_LAST
        for column in range(width):
            state = states[slots[row], column]
            if not is_repeat:
                if age == 0:
                    state[LAST_VALUE] = state[LEVEL] = state[BEFORE] = state[MOVE] = np.nan
                    state[RUN] = state[SIGNALS] = state[ABSENCES] = 0
                value, passed = raw[row, column], steps[row, TIME_PASSED]
                _take_value(
                    state, value, counters[column], max_moves[column], passed, level_rows, move_rows
                )
            for feature in range(LEVEL, RUN + 1):
                raw[row, feature * width + column] = state[feature]


@inline
def _take_value(
    state: np.ndarray,
    value: float,
    direction: int,
    max_move: float,
    passed: float,
    level_rows: float,
    move_rows: float,
) -> None:
    """Advance one column by one row. A blank cell and a counter's reset change no mean."""
    if value != value:
        state[ABSENCES] += 1
        return
    last_value, absences = state[LAST_VALUE], state[ABSENCES]
    state[RUN] = state[RUN] + 1 if value == last_value else 1
    state[LAST_VALUE], state[ABSENCES] = value, 0
    signal = (value - last_value) / (passed + absences) if direction else value
    if not signal * direction >= 0:
        return
    previous, count = state[LAST_SIGNAL], state[SIGNALS] + 1
    state[LAST_SIGNAL], state[SIGNALS] = signal, count
    if count == 1:
        state[LEVEL] = state[BEFORE] = signal
        return
    is_fresh = absences <= MAX_ABSENCES
    state[LEVEL] = _mix(state[LEVEL], signal, min(count, level_rows))
    state[BEFORE] = _mix(state[BEFORE], previous if is_fresh else signal, min(count, level_rows))
    if is_fresh:
        move, old = min(abs(signal - previous), max_move), state[MOVE]
        state[MOVE] = _mix(old, move, min(count - 1, move_rows)) if old == old else move


@inline
def _mix(mean: float, value: float, rows: float) -> float:
    mean += (value - mean) / rows
    return 0.0 if abs(mean) < TINY else mean


@kernel
def make_views(
    raw: np.ndarray,
    scaled: np.ndarray,
    counters: np.ndarray,
    forecast: np.ndarray,
    usual_moves: np.ndarray,
    rests: np.ndarray,
    max_runs: np.ndarray,
    units: np.ndarray,
    views: np.ndarray,
) -> None:
    """Write each column's level, surprise and activity into `views`, and then the flags.

    `scaled` has the points of the rows' levels, and below them those of the levels a row earlier.
    A matrix product is not used, since its last digits depend on the number of rows.
    """
    n_rows, width = len(raw), len(counters)
    for row in range(n_rows):
        level, before, view = scaled[row], scaled[n_rows + row], views[row]
        for column in range(width):
            view[column] = view[width + column] = level[column]
        for cause in range(width):
            for column in range(width):
                view[width + column] -= before[cause] * forecast[cause, column]
        for column in range(width):
            if abs(before[column]) > USUAL_REACH and before[column] * view[width + column] < 0:
                view[width + column] = 0.0
            if counters[column]:
                view[column] = raw[row, LEVEL * width + column]
            move = raw[row, MOVE * width + column] / usual_moves[column]
            view[ACTIVITY * width + column] = math.log((move if move == move else 1.0) + STILL)
        for place in range(3 * width):
            view[place] = view[place] / units[place] if view[place] == view[place] else 0.0
            view[place] = min(max(view[place], -MAX_VIEW), MAX_VIEW)
        for column in range(width):
            overrun = raw[row, RUN * width + column] / max_runs[column]
            if overrun > 1 and not _is_among(raw[row, column], rests[column]):
                # Distances grow with the root of the dimensions, and this must stand out of them.
                view[ACTIVITY * width + column] -= math.sqrt(3 * width) * math.log(overrun)
        for flag in range(width, len(level)):
            view[2 * width + flag] = level[flag]


@inline
def _is_among(value: float, values: np.ndarray) -> bool:
    found = value != value
    for other in values:
        found |= value == other
    return found
