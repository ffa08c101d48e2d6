"""Choosing rows: greedy cover on bitmaps, farthest first, and k-means."""
