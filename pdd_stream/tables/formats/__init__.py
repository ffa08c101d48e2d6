"""One reader for each kind of input. Each imports its library, so none is loaded until needed."""
