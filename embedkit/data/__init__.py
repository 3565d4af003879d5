"""Reading users' tables and folders, splitting their rows, and reading and downloading the benchmarks."""
