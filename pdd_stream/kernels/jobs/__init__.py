"""What a search can be asked for. Each job is a named tuple with its own traversal hooks."""
