"""Training rows as the kernels need them: transformed, in leaves and partitions, in memory or on disk."""
