"""Finding where a model fails and on what, with no attribute labels."""
