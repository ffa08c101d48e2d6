"""Delimited text, and spreadsheets, which are laid out as freely."""
