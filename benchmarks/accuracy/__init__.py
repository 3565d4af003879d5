"""Worst-group accuracy of every method, on tasks cut from real data."""
