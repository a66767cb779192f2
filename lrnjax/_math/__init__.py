"""Maths that several operators share. It knows nothing of operators or of the primitive."""
