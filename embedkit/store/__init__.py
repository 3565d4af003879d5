"""Files: manifests, caches, runs and results."""
