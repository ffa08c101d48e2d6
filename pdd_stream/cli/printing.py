"""Results as lines of text for people."""

import math
from collections.abc import Iterator
from typing import Any

import pdd_stream as ps
from pdd_stream.runtime.memory import format_size

MAX_NAMES = 20
MAX_SCHEMA_LINES = 100


def align(facts: dict[str, Any]) -> list[str]:
    """Set names and values in two columns, leaving out the facts that are None."""
    facts = {name: value for name, value in facts.items() if value is not None}
    width = max(map(len, facts))
    return [f"{name:<{width}}  {value}" for name, value in facts.items()]


def count_of(part: int, whole: int) -> str:
    return f"{part:,} of {whole:,}" + (f" ({percent(part / whole)})" if whole else "")


def percent(share: float) -> str:
    return f"{100 * share:.3g}%" if share >= 1e-6 or not share else "under 0.0001%"


def list_names(names: list[str]) -> str:
    more = f" and {len(names) - MAX_NAMES:,} more" if len(names) > MAX_NAMES else ""
    return ", ".join(names[:MAX_NAMES]) + more


def describe_model(summary: dict[str, Any]) -> list[str]:
    """Describe a model from its summary."""
    names, groups, ball = summary["feature_names"], summary["groups"], summary["rule"] == "ball"
    rolling = summary["settings"].get("rolling")
    facts = {
        "prototypes": count_of(summary["prototypes"], summary["n_training"]) + " training rows",
        "held out": f"{summary['n_held_out']:,} rows" if summary["n_held_out"] else None,
        "columns": f"{summary['columns']:,}" + (f": {list_names(names)}" if names else ""),
        "categories": list_names(summary["category_names"]) or None,
        "conditions": list_names(summary["conditions"]) or None,
        "temporal": "yes: a row is judged with its recent past" if summary["temporal"] else None,
        "rolling": rolling and f"{rolling:,} rows",
        "index": summary["index_name"],
        "group": summary["group_name"],
        "detectors": None
        if groups is None
        else f"a pooled one, and {len(groups):,}: {list_names(groups)}",
        "rule": summary["rule"],
        "metric": summary["metric"],
        "scale": summary["settings"].get("scale"),
        "k": f"{summary['k']:,}" if ball else None,
        "theta": f"{summary['theta']:.6g}" if ball else None,
        "threshold": f"{summary['threshold']:.6g}",
        "false alarms": _describe_false_alarms(summary),
        "note": (summary["calibration"] or {}).get("note"),
        "complete": None
        if summary["complete"] or not ball
        else "no: it may reject training inliers",
    }
    return [*align(facts), *map(_describe_cluster, summary["remote_clusters"])]


def _describe_cluster(cluster: dict[str, Any]) -> str:
    whose = "" if cluster["group"] is None else f" of {cluster['group']}"
    return (
        f"About {cluster['rows']:,} training rows{whose} ({percent(cluster['share'])}) form a "
        f"remote cluster, far from the others in {list_names(cluster['columns'])}; see rows "
        f"{list_names([str(row) for row in cluster['examples']])}. They were learned as normal. If "
        "they are faults, leave them out with --where, or give --contamination."
    )


def _describe_false_alarms(summary: dict[str, Any]) -> str:
    if summary["calibration"] is None:
        return "not calibrated"
    rate = percent(summary["calibration"]["false_alarm_rate"])
    if summary["calibration"]["lapsed"]:
        return f"set for {rate}, but that lapsed in an update"
    low, high = map(percent, summary["false_alarm_interval"])
    contamination = summary["calibration"]["contamination"]
    if contamination:
        highest = percent(summary["calibration"]["false_alarm_rate"] + contamination)
        rate += f" to {highest}, as the training rows were more or less dirty"
    if summary["calibration"]["kind"] in ("folds", "nights"):
        return f"set for {rate}; measured, not proven, at {low} to {high} (95% interval)"
    return f"set for {rate}; this model's own rate is {low} to {high} (95% interval)"


def describe_evaluation(result: "ps.Evaluation") -> list[str]:
    """Describe how well a model found the labelled faults."""

    def ranking(figure: float) -> str:
        error = f" ± {result.ranking_error:.1g}" if result.ranking_error else ""
        return "needs both normal rows and faults" if math.isnan(figure) else f"{figure:.4f}{error}"

    def share(rate: float, rows: int, kind: str) -> str:
        return f"{percent(rate)} of {rows:,} {kind} rows" if rows else f"no {kind} rows"

    facts = {
        "AUROC": ranking(result.auroc),
        "average precision": ranking(result.average_precision),
        "false alarms": share(result.false_alarm_rate, result.rows - result.fault_rows, "normal"),
        "detected": share(result.detection_rate, result.fault_rows, "fault"),
        "faults caught": count_of(result.faults_caught, result.faults),
        "false incidents": count_of(result.false_incidents, result.incidents),
        "skipped": f"{result.skipped:,} rows" if result.skipped else None,
    }
    return align(facts)


def describe_data(found: dict[str, Any]) -> Iterator[str]:
    """Describe a data file from what `tables.describe` found."""
    names, others = found["feature_names"], found["other_columns"]
    facts = {
        "format": found["format"],
        "files": f"{found['files']:,}" if found["files"] > 1 else None,
        "data set": found["dataset"],
    }
    if found["rows"] is not None:
        facts |= {
            "rows": f"{found['rows']:,}",
            "features": f"{found['columns']:,} of type {found['dtype']}"
            + (f": {list_names(names)}" if names else ""),
            "index": found["index"],
            "group": found["group"],
            "other columns": list_names(others) or None,
            "read as": found["access"],
            "reader needs": format_size(found["least_memory"]) if found["least_memory"] else None,
        }
    yield from align(facts)
    schema = found["schema"]
    if schema:
        yield "schema:"
        yield from align(
            {
                f"  {_name_column(entry)}": f"{entry['kind']} ({entry['type']}): {entry['use']}"
                for entry in schema[:MAX_SCHEMA_LINES]
            }
        )
        if len(schema) > MAX_SCHEMA_LINES:
            yield f"  and {len(schema) - MAX_SCHEMA_LINES:,} more, which --json lists"
    if found["contents"]:
        yield "contents:"
        yield from align(
            {
                f"  {entry['name']}": f"{entry['kind']}, shape {tuple(entry['shape'])}"
                for entry in found["contents"]
            }
        )
    yield from found["notes"]


def _name_column(entry: dict[str, Any]) -> str:
    column, count = entry["column"], entry["count"]
    if isinstance(column, str):
        return column if column.isprintable() else repr(column)
    return f"columns {column} to {column + count - 1}" if count > 1 else f"column {column}"
