"""Trees of named arrays: HDF5, Zarr, MATLAB, .npz, safetensors, xarray and AnnData."""
