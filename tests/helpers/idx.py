"""Writes arrays in MNIST's file format, so that the examples can be tested without a download."""

import gzip
import struct


def write_idx(path, array):
    """Write a NumPy array as an IDX file of bytes, gzipped if the path ends in ``.gz``."""
    # Two zeros, the code for unsigned bytes and the number of axes, and then each axis's length.
    header = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape)
    data = header + array.astype("u1").tobytes()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
