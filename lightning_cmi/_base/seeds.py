"""Seeds for the package's own random streams: the noise, the choice of pairs, and side passes."""

import hashlib


def derive_seed(*parts: object) -> int:
    """Hash the ``repr`` of the parts into a 62-bit number, which is the same in every process.

    A generator that is seeded with the user's own seed would repeat the global stream. So each of
    the package's streams is seeded from here, with a label of its own among the parts.
    """
    digest = hashlib.sha256(repr(parts).encode()).digest()
    # Two bits are dropped, so that the seed plus a step count still fits into an int64.
    return int.from_bytes(digest[:8], "little") >> 2
