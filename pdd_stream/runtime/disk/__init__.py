"""Files that are written whole, locked, checked, and kept between runs."""
