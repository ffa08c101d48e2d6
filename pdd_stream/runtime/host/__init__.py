"""Sharing a process with its host: cores, the allocator, BLAS and the parser."""
