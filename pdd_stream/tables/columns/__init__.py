"""Typed columns, as every format hands them over, and conversions of their values."""
