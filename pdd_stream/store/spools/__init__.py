"""Flat copies of tables that are dear to read twice."""
