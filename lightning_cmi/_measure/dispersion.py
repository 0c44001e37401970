"""The terms of GradientDispersion: how far a step's gradient lies from the twins' mean gradient."""

import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._base.seeds import derive_seed
from lightning_cmi._base.tensors import filled, gradient, inner, norm, subtract, upload
from lightning_cmi._data.examples import Source
from lightning_cmi._data.sample import Sample
from lightning_cmi._measure.step import BatchRejected, MicroBatch, Runner, side_loss
from lightning_cmi.functional._dispersion import hessian_probe

_TRIALS = 15


class DispersionEngine:
    """Measures how far each step's gradient lies from the twins' mean gradient, during one fit.

    ``updates`` is always the number of the run's updates so far.
    """

    def __init__(
        self, runner: Runner, train: Source, twins: Sample, seed: int, world_size: int
    ) -> None:
        self._runner, self._train, self._twins, self._seed, self._world_size = (
            runner,
            train,
            twins,
            seed,
            world_size,
        )
        self._sizes: list[int] = []
        self._batch_size, self._one_example = 1, train.draw(train.indices[:1], 0)
        self._is_mean: bool | None = None
        self._centre: dict[Tensor, Tensor] = {}

    def note_batch(self, size: int, context: Any, is_first: bool) -> None:
        """A micro-batch starts, perhaps the first of its step."""
        self._sizes, self._batch_size = (
            [size] if is_first else [*self._sizes, size],
            max(self._batch_size, size),
        )
        self._context = context

    def find_centre(self, params: list[Tensor], updates: int) -> None:
        """What the step's gradient would be if each of its examples had the twins' mean gradient."""
        twins = self._twins.draw(range(len(self._twins.indices)), self._seed_for("twins", updates))
        centre = filled(params, [None] * len(params))
        with self._runner.isolated(copy_weights=self._is_mean is None):
            if self._is_mean is None:
                self._is_mean = self._loss_is_mean(twins, params, updates)
            count = (len(self._sizes) if self._is_mean else sum(self._sizes)) * self._world_size
            for chunk in torch.arange(len(twins)).tensor_split(-(-len(twins) // self._batch_size)):
                share = count * (len(chunk) if self._is_mean else 1) / len(twins)
                grads = gradient(self._loss([twins[i] for i in chunk]), params, self._runner.scale)
                torch._foreach_add_(centre, grads, alpha=share)
        self._centre = dict(zip(params, centre, strict=True))

    @property
    def awaits_update(self) -> bool:
        """Whether a centre has been found, and its step has not been measured."""
        return bool(self._centre)

    def measure(
        self, gains: dict[Tensor, float], found_inf: Tensor | None = None
    ) -> dict[str, Any]:
        """The terms of the step whose gradient is in the parameters' ``grad``.

        ``found_inf`` is a GradScaler's count of overflows, on the device. Above 0, the step was skipped.
        """
        params, centre, self._centre = list(gains), self._centre, {}
        offsets = subtract(filled(params, [p.grad for p in params]), [centre[p] for p in params])
        squares = inner(offsets, offsets)
        scaled = upload(list(gains.values()), squares.device).square() @ squares
        overflows = squares.new_zeros(()) if found_inf is None else found_inf.sum()
        return {
            "scaled_dispersion": scaled,
            "dispersion": squares.sum(),
            "num_parameters": sum(map(torch.numel, params)),
            "is_applied": overflows == 0,
        }

    def hessian_trace(self, params: list[Tensor], num_probes: int, updates: int) -> float:
        """Of the mean training loss. Each probe takes a batch of its own, which keeps the estimate unbiased."""
        size, probes = min(self._batch_size, len(self._train.indices)), []
        generator = torch.Generator().manual_seed(self._seed_for("signs", updates))
        with (
            self._runner.isolated(copy_weights=False),
            sdpa_kernel(SDPBackend.MATH),
        ):  # the others have no second derivative
            for probe in range(num_probes):
                seed = self._seed_for(f"probe {probe}", updates)
                loss = self._loss(
                    Sample.choose(self._train, size, seed, "batch").draw(range(size), seed)
                )
                if loss is not None:
                    probes.append(float(hessian_probe(loss, params, generator)))
        return (
            sum(probes) / max(len(probes), 1) / self._runner.weight / (1 if self._is_mean else size)
        )

    def _loss_is_mean(self, twins: list[Any], params: list[Tensor], updates: int) -> bool:
        """Exchange the first example of a batch. The gradient's change shrinks with the batch's size only for a mean.

        Penalties and the other examples cancel. Several trials even out the first example's random draws.
        The loss is not scaled, since a GradScaler starts with a scale that overflows.
        """
        large, streams, ratios = min(max(self._batch_size, 8), 32), self._runner.streams, []
        for trial in range(_TRIALS):
            first, second = (twins[(2 * trial + k) % len(twins)] for k in (0, 1))
            streams.seed(self._seed_for(f"trial {trial}", updates))
            changes = []
            for size in (2, large):
                grads = []
                for example in (first, second):
                    with streams.forked():
                        loss = self._loss([example, *[second] * (size - 1)])
                        grads.append(gradient(loss, params, scale=1.0))
                changes.append(float(norm(subtract(*grads))))
            if min(changes) > 0:
                ratios.append(changes[1] / changes[0])
        return not ratios or statistics.median(ratios) < (2 / large) ** 0.5

    def _loss(self, examples: Sequence[Any]) -> Tensor | None:
        micro = MicroBatch(
            (), self._one_example * self._batch_size, self._context
        )  # of the real size and form
        try:
            with torch.compiler.set_stance("force_eager"):
                return side_loss(self._runner, micro, examples)
        except BatchRejected as error:
            raise UnsupportedSetupError(
                f"GradientDispersion needs a step that takes batches of any size, of twins too, but {error}."
            ) from error

    def _seed_for(self, role: str, updates: int) -> int:
        return derive_seed("dispersion", role, self._seed, updates)
