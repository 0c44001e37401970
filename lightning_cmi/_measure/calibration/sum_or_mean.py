"""Tells a loss that sums over its examples from one that averages them.

Calibration needs that for a plan, and ``GradientDispersion`` to scale the twins' mean gradient.
"""

from collections.abc import Callable

from torch import Tensor

from lightning_cmi._base.tensors import norm, subtract


def is_sum(gradient_of_copies: Callable[[int], list[Tensor]], copies: int, rtol: float) -> bool:
    """Whether a batch's gradient grows in step with the number of times that it holds its examples.

    In a sum, each further copy adds the same. In a mean, it adds nothing, or less and less if the
    examples are coupled. Penalties cancel, since only differences are compared.

    Args:
        gradient_of_copies: The gradient of a batch that holds some examples so many times.
        copies: The most to try, at least 3. With more, a coupled mean is told more surely.
        rtol: The share of a gradient that may be rounding error.
    """
    once = gradient_of_copies(1)
    after_one = norm(subtract(gradient_of_copies(2), once))
    rounding_error = rtol * norm(once)
    if (copies - 1) * after_one <= rounding_error:
        return False  # the usual mean, which is thus spared the largest batch
    after_all = norm(subtract(gradient_of_copies(copies), once))
    # Their ratio is copies - 1 in a sum, and about 1 in a mean. The threshold lies halfway between
    # on a logarithmic scale.
    keeps_growing = after_all > (copies - 1) ** 0.5 * after_one
    return bool(keeps_growing and after_all > rounding_error)
