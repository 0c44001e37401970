"""Five small problems that show the bounds of Wang's 2023 tutorial beside the true value.

    python -m examples.tutorial --output tutorial.png

Each problem has a file, whose ``values(n)`` works out the inputs of its bounds for n training
examples. The first entry of the result is the true value, which the others are drawn beside.
"""
