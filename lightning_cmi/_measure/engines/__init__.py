"""The ways from a recorded step to its terms: layer by layer, or by replay."""
