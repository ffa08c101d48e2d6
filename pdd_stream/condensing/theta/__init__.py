"""Choosing theta, in `choice`. `probes` suggest one, and it is raised to meet a ceiling.

That takes `trials` of whole covers, or on a large store the `steering` of a single one.
"""
