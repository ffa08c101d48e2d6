"""Results on standard output, as JSON or for people."""

from collections.abc import Iterable
from typing import Any

import click

from pdd_stream.cli.options import Options
from pdd_stream.runtime.messages import one_line, strict_json

MOST_NAMES = 20


def show(options: Options, result: dict[str, Any], lines: Iterable[str]) -> None:
    """Print `result` under --json, and otherwise `lines` unless --quiet is set."""
    if options["as_json"]:
        click.echo(strict_json(result))
    elif not options["quiet"]:
        for line in lines:
            click.echo(one_line(line))


def aligned(facts: dict[str, Any]) -> list[str]:
    """Set names and values in two columns, leaving out the facts that are None."""
    facts = {name: value for name, value in facts.items() if value is not None}
    width = max(map(len, facts))
    return [f"{name:<{width}}  {value}" for name, value in facts.items()]


def count_of(part: int, whole: int) -> str:
    return f"{part:,} of {whole:,}" + (f" ({percent(part / whole)})" if whole else "")


def percent(share: float) -> str:
    return f"{100 * share:.3g}%" if share >= 1e-6 or not share else "under 0.0001%"


def name_list(names: list[str]) -> str:
    more = f" and {len(names) - MOST_NAMES:,} more" if len(names) > MOST_NAMES else ""
    return ", ".join(names[:MOST_NAMES]) + more


def model_lines(summary: dict[str, Any]) -> list[str]:
    """Describe a model from its summary."""
    names, groups, ball = summary["feature_names"], summary["groups"], summary["rule"] == "ball"
    facts = {
        "prototypes": count_of(summary["prototypes"], summary["n_training"]) + " training rows",
        "held out": f"{summary['n_held_out']:,} rows" if summary["n_held_out"] else None,
        "columns": f"{summary['columns']:,}" + (f": {name_list(names)}" if names else ""),
        "categories": name_list(summary["category_names"]) or None,
        "rolling": (rows := summary["settings"].get("rolling")) and f"{rows:,} rows",
        "index": summary["index_name"],
        "group": summary["group_name"],
        "detectors": None
        if groups is None
        else f"a pooled one, and {len(groups):,}: {name_list(groups)}",
        "rule": summary["rule"],
        "metric": summary["metric"],
        "scale": summary["settings"].get("scale"),
        "k": f"{summary['k']:,}" if ball else None,
        "theta": f"{summary['theta']:.6g}" if ball else None,
        "threshold": f"{summary['threshold']:.6g}",
        "false alarms": _false_alarms(summary),
        "complete": None
        if summary["complete"] or not ball
        else "no: it may reject training inliers",
    }
    return aligned(facts)


def _false_alarms(summary: dict[str, Any]) -> str:
    if summary["calibration"] is None:
        return "not calibrated"
    rate = percent(summary["calibration"]["false_alarm_rate"])
    if summary["calibration"]["lapsed"]:
        return f"set for {rate}, but that lapsed in an update"
    low, high = map(percent, summary["false_alarm_interval"])
    if dirt := summary["calibration"]["contamination"]:
        most = percent(summary["calibration"]["false_alarm_rate"] + dirt)
        rate += f" to {most}, as the training rows were more or less dirty"
    if summary["calibration"]["kind"] in ("folds", "nights"):
        return f"set for {rate}; measured, not proven, at {low} to {high} (95% interval)"
    return f"set for {rate}; this model's own rate is {low} to {high} (95% interval)"
