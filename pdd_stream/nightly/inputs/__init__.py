"""The input files: which there are, what is new in them, and what is wrong with them."""
