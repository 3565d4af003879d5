"""Fitting linear heads to arrays."""
