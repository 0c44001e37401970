"""From a recorded step to its terms. Start with ``engine.py``, which uses all the rest.

- ``comparisons/``: what the real run is compared with, and how examples make up a gradient.
- ``calibration/``: works out, once, how a training step can be read example by example.
- ``engines/``: measure a step, by that plan or by replay.
- ``checks/``: test the result, and return flags.
"""
