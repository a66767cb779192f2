"""Local contrast normalization."""
