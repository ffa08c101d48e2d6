"""Arrow's tables in memory, and Parquet files and folders."""
