"""Fast CPDD. `rounds` is the paper's loop, and `driver` runs it on a store of any size."""
