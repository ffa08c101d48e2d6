"""Score files: which rows are alarms, what is said about each row, and HDF5, CSV and Parquet."""

from pdd_stream.results.writing import Tally, check_format, write_scores

__all__ = ["Tally", "check_format", "write_scores"]
