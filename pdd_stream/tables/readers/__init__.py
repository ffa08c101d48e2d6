"""The readers, each of which opens one kind of input as a `Source` of typed columns.

`files` chooses the reader for a path, and `objects` for something that is already in the process.
A reader that needs an optional library is imported only when it is used. There are three families.

- Columns. `frames` reads those in memory and `parquet` those in a file, both with the help of
  `arrow`. `parquet_folders` finds a folder's files and keys, and `parquet_layout` measures pages
  and footers.
- Named arrays. `trees` finds the table among them, and `encodings` decodes what their attributes
  describe. `hdf5` (with `hdf5_arrays` and `pandas_stores`), `zarr_stores` and `array_files` list
  the arrays of one format each, and `lazy_arrays` wraps those of other libraries.
- Text. `csv` and its helpers read delimited text, which `excel` and `pipes` also supply.

`feature_maps` turns an array of images from any of these into a row for each position.
"""
