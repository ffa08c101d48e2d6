"""What follows a cover: `pruning`, `filling` up to a size, and the `assembly` of the model."""
