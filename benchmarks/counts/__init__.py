"""Counts from programs that are compiled for absent GPUs. None of them is a timing."""
