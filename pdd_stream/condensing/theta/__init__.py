"""Choosing theta: `probes` suggest one, `trials` meet a ceiling, and `choice` joins the two."""
