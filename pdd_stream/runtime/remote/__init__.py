"""Running on a dask cluster."""
