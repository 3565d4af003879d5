"""The methods. Each is a frozen dataclass of settings that turns a `Task` into a `Fit`."""
