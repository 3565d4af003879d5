"""The methods. Each turns a `Task` into a `Fit`; `catalog.methods` lists them by name."""
