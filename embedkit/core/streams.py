"""Random streams named by their purpose, so that one draw never shifts another."""

import zlib

import numpy as np

from embedkit.errors import EmbedkitError


def stream(seed: int, *purpose: str | int | float) -> np.random.Generator:
    if not 0 <= seed < 1 << 63:
        raise EmbedkitError(f"A seed must be zero or more, and under 2**63, not {seed}.")
    return np.random.default_rng([seed, *(zlib.crc32(str(part).encode()) for part in purpose)])
