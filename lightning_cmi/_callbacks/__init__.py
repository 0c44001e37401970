"""The callbacks. They connect the other parts, and compute nothing."""
