"""A job with `model = "fit"`: what it learns from each night, and how it sets thresholds."""
