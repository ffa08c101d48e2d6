"""Training rows as the kernels need them: in leaves and partitions, in memory or on disk."""
