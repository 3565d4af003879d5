import embedkit.models  # noqa: F401 - switches telemetry off before a peer imports a model library
