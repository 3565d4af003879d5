"""The benchmarks as they are distributed. Each module named by a `Benchmark.reader` turns one into a table."""
