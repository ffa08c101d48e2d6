"""The ways to offer rows to a job, and the arithmetic by which they filter."""
