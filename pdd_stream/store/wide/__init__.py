"""Wide Euclidean rows: their frame, their int16 codes, and when to build which."""
