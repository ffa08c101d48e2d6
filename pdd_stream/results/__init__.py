"""Score and incident files: which rows are alarms, what is said of them, and the formats."""

from pdd_stream.results.incidents import write_incidents
from pdd_stream.results.writing import Tally, check_format, write_scores

__all__ = ["Tally", "check_format", "write_incidents", "write_scores"]
