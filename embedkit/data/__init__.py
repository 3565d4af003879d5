"""Users' tables and folders, and the benchmarks."""
