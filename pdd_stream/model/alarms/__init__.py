"""Joining the rejected rows of a group into incidents."""
