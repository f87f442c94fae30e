"""Kernels with seeded bugs, and with right configs that only round differently, for checking.py."""
