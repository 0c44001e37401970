"""Upper limits on an algorithm's information, to pass to ``cmi_bound`` or ``iomi_bound``.

Users call these functions directly. Results are in nats, and float64. Theorems are numbered as in
Wang's 2023 tutorial, "Information-theoretic analysis for generalization of learning algorithms".
"""

import math

import torch
from torch import Tensor

from lightning_cmi.functional._inputs import (
    Numbers,
    as_float64,
    broadcast,
    forward_strided,
    in_range,
    require,
    whole_number,
)

#: Of the binomial coefficients, only those this near to the largest are added up. Up to n = 10⁹,
#: the others are under e⁻⁶⁰ of it. For a larger n they change the result by under 10⁻⁹ of itself.
_WINDOW = 2**18
#: From this argument on, Stirling's series for ln Γ is exact to rounding after its 1/12x.
_STIRLING_START = 1e4
#: By this share, rounding may have made a covariance asymmetric, or an eigenvalue negative.
_TOLERANCE = 1e-5
#: An eigenvalue counts as 0 under so many rounding errors of the largest, for each dimension.
_ROUNDINGS = 4


def vc_information(dimension: Numbers, n: Numbers) -> Tensor:
    r"""Limit the information in a binary classifier's predictions by its VC dimension.

    This is Theorem 6 of Wang (2023). On :math:`2n` inputs, a class of VC dimension :math:`d` can
    make only so many different vectors of predictions (the lemma of Sauer and Shelah). So the
    information :math:`I` between the predictions and the choice of which :math:`n` inputs were
    trained on is limited:

    .. math:: I \le \ln\,\sum_{j=0}^{d} \binom{2n}{j}

    The result does not limit the conditional mutual information of the weights, which may hold
    more.

    Args:
        dimension: :math:`d`, a whole number. Halfspaces in :math:`p` dimensions have :math:`p + 1`.
        n: The number of training examples.

    Returns:
        The limit in nats, in float64 and in the shape that the arguments broadcast to. Pass it to
        :func:`cmi_bound`, for a bound on the expected gap in the 0-1 loss.

    Raises:
        ValueError: If an argument is out of its range, or the shapes do not fit.

    Example:
        A linear classifier of 784 pixels, trained on 60,000 images:

        >>> from lightning_cmi.functional import cmi_bound, vc_information
        >>> cmi_bound(vc_information(785, 60_000), 60_000)
        tensor(0.3969, dtype=torch.float64)
    """
    dimension, n = broadcast(
        dimension=whole_number("dimension", dimension, least=0), n=whole_number("n", n)
    )
    both = zip(dimension.flatten().tolist(), n.flatten().tolist(), strict=True)
    return n.new_tensor([_log_binomial_sum(2 * size, d) for d, size in both]).view(n.shape)


def _log_binomial_sum(total: float, last: float) -> float:
    """Return ln Σ_{j ≤ last} C(total, j), in a time that does not grow with the arguments."""
    middle = total // 2  # where the coefficients are largest
    high = min(last, total, middle + _WINDOW)
    low = max(0, min(last, middle) - _WINDOW)
    j = high - torch.arange(int(high - low), dtype=torch.float64, device="cpu")
    # Going down from `high`, each step multiplies by C(total, j - 1) / C(total, j).
    log_steps = (j / (total - j + 1)).log()
    relative_to_high = torch.cat([log_steps.new_zeros(1), log_steps.cumsum(0)])
    return _log_binomial(total, high) + float(relative_to_high.logsumexp(0))


def _log_binomial(total: float, chosen: float) -> float:
    """Return ln C(total, chosen)."""
    chosen = min(chosen, total - chosen)
    small, large = total - chosen + 1, total + 1
    if small < _STIRLING_START:
        return math.lgamma(large) - math.lgamma(small) - math.lgamma(chosen + 1)
    # ln Γ(large) - ln Γ(small) would lose its digits, so their series are subtracted term by term.
    leading = (small - 0.5) * math.log1p(chosen / small) + chosen * (math.log(large) - 1)
    return leading + (1 / large - 1 / small) / 12 - math.lgamma(chosen + 1)


def sde_information(dispersion: Numbers, covariance: Tensor, *, pool_runs: bool = False) -> Tensor:
    r"""Limit the information of the stochastic differential equation (SDE) that stands for SGD.

    The SDE replaces a minibatch's gradient by the full batch's gradient :math:`G`, plus normal
    noise that has the minibatch's covariance :math:`C`. With :math:`d` parameters, and the
    ``dispersion`` :math:`V`, the information between its output :math:`W` and the training set
    :math:`S` is limited (Wang 2023, eq. 11):

    .. math::

        I(W; S) \le \frac{1}{2} \sum_{\text{steps}}
        \left( d \, \ln\,\frac{V + \mathrm{tr}\,C}{d} - \ln\,\det\,C \right)

    Pass the result to :func:`iomi_bound`. That bounds the gap of the SDE, and **not that of SGD**.

    Usually :math:`C` depends on the training set. The limit then has the expectation of
    :math:`V + \mathrm{tr}\,C` inside the first logarithm, and the expectation of
    :math:`\ln\,\det\,C`. Estimate it from many runs, with ``pool_runs=True``. The mean of single
    runs' values is too low, since it misses what the size of the noise gives away. For the same
    reason, an estimate from only a few runs is too low on average.

    The limit is infinite if any :math:`C` is singular, to within the rounding of its dtype. The
    covariance of :math:`n` examples' gradients is singular if :math:`d \ge n`, as in most neural
    networks.

    Args:
        dispersion: :math:`V = \mathbb{E} \|G - c\|^2` before each step, of shape (..., steps). The
            centre :math:`c` may depend on the weights but not on the training set, as the
            population's gradient does.
        covariance: :math:`C` at each step, of shape (..., steps, d, d).
        pool_runs: Whether the first axis of ``covariance`` runs over independent runs, each with a
            new training set. ``dispersion`` may then hold each run's own :math:`\|G - c\|^2`.

    Returns:
        The limit in nats, in float64 and of shape (...), less the first axis with ``pool_runs``.

    Raises:
        ValueError: If a covariance is not symmetric and positive semi-definite, the dispersion is
            negative, or the shapes do not fit.

    Example:
        Ten steps with a single parameter:

        >>> import torch
        >>> from lightning_cmi.functional import sde_information
        >>> sde_information([0.1] * 10, torch.full((10, 1, 1), 0.4))
        tensor(1.1157, dtype=torch.float64)
    """
    matrices = _square_matrices(covariance)
    log_det = _log_determinants(matrices, _eps_of(covariance))  # (..., steps)
    dispersion = in_range("dispersion", dispersion)
    if pool_runs and log_det.ndim < max(2, dispersion.ndim):
        raise ValueError(
            "With pool_runs, covariance must have the shape (runs, ..., steps, d, d), and "
            f"dispersion no further axes; got {tuple(matrices.shape)} and "
            f"{tuple(dispersion.shape)}."
        )
    # The error for shapes that do not fit then shows the covariance's axes before (d, d).
    dispersion, log_det = broadcast(dispersion=dispersion, covariance=log_det)

    d = matrices.shape[-1]
    trace = matrices.diagonal(dim1=-2, dim2=-1).sum(-1).to(log_det.device)
    variance = (dispersion + trace) / d  # of a step's gradient, per parameter
    if pool_runs:
        if len(log_det) < 2:
            raise ValueError(
                "With pool_runs, the first axis of covariance must hold at least 2 runs, and "
                f"should hold many; got {len(log_det)}."
            )
        variance, log_det = variance.mean(0), log_det.mean(0)
    per_step = (d * variance.log() - log_det).clamp(min=0) / 2
    per_step = torch.where(log_det.isfinite(), per_step, math.inf)
    return torch.atleast_1d(per_step).sum(-1)


def _square_matrices(covariance: Tensor) -> Tensor:
    """Return the covariances in float64, checked to be finite and of shape (..., d, d)."""
    matrices = as_float64("covariance", covariance)
    if matrices.ndim < 2 or matrices.shape[-1] != matrices.shape[-2] or not matrices.shape[-1]:
        raise ValueError(
            "covariance must have the shape (steps, d, d), also for d = 1; got "
            f"{tuple(matrices.shape)}."
        )
    require(matrices.isfinite(), matrices, "covariance must be finite")
    return matrices


def _eps_of(covariance: Tensor) -> float:
    """The relative rounding error of the dtype in which the user has made the covariances."""
    has_own_dtype = hasattr(covariance, "dtype")  # a list would become float32
    dtype = torch.as_tensor(forward_strided(covariance)).dtype if has_own_dtype else torch.float64
    return torch.finfo(dtype if dtype.is_floating_point else torch.float64).eps


def _log_determinants(matrices: Tensor, eps: float) -> Tensor:
    """Check some covariances, (..., d, d), and return each one's ln det: -∞ if singular."""
    variances = matrices.diagonal(dim1=-2, dim2=-1)  # (..., d)
    require(variances >= 0, variances, "covariance must have no negative variance on its diagonal")
    # Correlations are judged, so that parameters of very different scales do not look singular.
    scales = torch.where(variances > 0, variances, 1).sqrt()
    correlations = matrices / scales[..., :, None] / scales[..., None, :]
    tolerance = max(_TOLERANCE, _ROUNDINGS * eps)
    asymmetry = (correlations - correlations.mT).abs()
    require(
        asymmetry <= tolerance,
        asymmetry,
        "covariance must be symmetric, so two mirrored correlations must differ by 0",
    )
    eigenvalues = torch.linalg.eigvalsh(correlations)  # (..., d), ascending
    smallest, largest = eigenvalues[..., 0], eigenvalues[..., -1]
    require(
        smallest >= -tolerance * largest,
        smallest,
        "covariance must be positive semi-definite, so its correlations' least eigenvalue must be "
        "at least 0",
    )
    is_singular = smallest <= _ROUNDINGS * matrices.shape[-1] * eps * largest
    log_det = eigenvalues.log().sum(-1) + variances.log().sum(-1)
    return log_det.masked_fill(is_singular, -math.inf)
