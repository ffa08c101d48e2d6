"""Score and incident files. `files` says what they hold, and `writers` has the formats."""

from pdd_stream.results.files import Tally, write_incidents, write_scores
from pdd_stream.tables.writers import check_format

__all__ = ["Tally", "check_format", "write_incidents", "write_scores"]
