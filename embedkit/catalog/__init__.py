"""The methods, backbones and benchmarks that are known by name."""
