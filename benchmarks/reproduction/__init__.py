"""The experiments of the PDD paper. Each returns Markdown and may save a plot."""
