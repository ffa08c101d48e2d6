"""The fitted, saved map from a table's columns to points, and back for explanations.

A row is first made into *cells*: its numbers, their rolling means and deviations with how full
their window is, and a code for each category. Cells hold nothing fitted. A *point* is the cells
filled, scaled and encoded.
"""

from pdd_stream.features.features import Features

__all__ = ["Features"]
