"""A model in files and pickles."""
