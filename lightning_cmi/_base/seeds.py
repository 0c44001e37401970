"""Seeds for private random streams."""

import hashlib


def derive_seed(*parts: object) -> int:
    """Hash the parts into a 62-bit seed.

    A generator seeded with the user's own seed would repeat the global stream, so every private stream goes
    through here with a label of its own.
    """
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little") >> 2
