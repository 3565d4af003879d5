"""One module per model library. Each has `load` and `save`."""
