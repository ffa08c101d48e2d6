"""What every job runs with: a memory budget, threads or a cluster, files, progress and errors.

Start at `run.Run`, which holds all of these for one call of the library.
"""
