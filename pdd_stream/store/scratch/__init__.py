"""Stores beyond memory: rows regrouped into partition files, or coded in place."""
