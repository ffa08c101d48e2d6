"""What every way of making a model does first: check the options, hold rows out, fit the scale."""
