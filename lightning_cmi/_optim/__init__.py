"""Optimizers that add Gaussian noise, and show each update to observers.

The callbacks' pipeline is such an observer: measuring a step begins with the ``Update`` from here.

- ``base`` has ``Update``, and what the two public optimizers in ``langevin`` and ``noisy`` share.
- ``levels`` checks their noise settings, and ``replicas`` that all processes draw the same noise.
- ``opacus`` makes an ``Update`` out of each step of Opacus's optimizer.
"""
