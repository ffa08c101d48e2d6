"""Only what pickles of earlier releases import from here. The code is in `search`."""
