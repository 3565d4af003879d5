"""Loading, running, training and exporting backbones."""

import os

# The Hugging Face client reads this when it is first imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# ONNX Runtime reads this when it starts.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
