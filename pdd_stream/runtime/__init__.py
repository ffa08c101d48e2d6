"""What every job needs: threads and executors, the memory budget, files, progress and errors."""
