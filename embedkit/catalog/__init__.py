"""Plain data: methods, backbones and benchmarks."""
