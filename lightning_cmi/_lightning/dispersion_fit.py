"""One fit, as GradientDispersion watches it."""

import inspect
import statistics
from collections.abc import Sequence, Sized
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from pytorch_lightning.utilities.data import extract_batch_size
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import BatchSampler

from lightning_cmi._data.held_out import augmentation_problem, overlap
from lightning_cmi._data.pairs import choose, fingerprint
from lightning_cmi._dispersion_ledger import DispersionLedger, DispersionRun
from lightning_cmi._engines.step import MicroBatch, filled, gradient, inner, norm, subtract, upload
from lightning_cmi._errors import UnsupportedSetupError
from lightning_cmi._lightning import assumptions, checks
from lightning_cmi._lightning.dashboard import Dashboard
from lightning_cmi._lightning.rehearsal import Context, LightningRehearsal
from lightning_cmi._optim.base import NoiseOptimizer
from lightning_cmi._ranks import Ranks
from lightning_cmi._seeds import derive_seed
from lightning_cmi.functional._dispersion import hessian_probe

_OWNER = "GradientDispersion"
_TRIALS = 15


class DispersionFit:
    """Lives from ``on_train_start`` until the stack is closed."""

    def __init__(
        self,
        trainer: Any,
        twins: Any,
        settings: DispersionRun,
        seed: int | None,
        ledger: DispersionLedger | None,
        problem: str | None,
        stack: ExitStack,
    ) -> None:
        self._trainer, self._ranks = trainer, Ranks(trainer.world_size)
        problems = [problem, _optimizer_problem(trainer, settings)]
        self._train, self._held_out = train, held_out = checks.sources(_OWNER, trainer, twins, self._ranks, problems)
        optimizer, seed = trainer.optimizers[0], self._ranks.shared_seed(seed, ledger.run.seed if ledger else None)
        self._twins = choose(held_out, min(settings.num_twins, len(held_out.indices)), seed, "twins")
        run = replace(settings, seed=seed, num_examples=len(train.indices), warnings=[])
        run.data = [fingerprint(train, []), fingerprint(held_out, self._twins)]
        run.is_noisy = isinstance(optimizer, NoiseOptimizer)
        if ledger is not None and any(getattr(ledger.run, x) != getattr(run, x) for x in (*_SETTINGS, "data")):
            problems.append("The sums so far were made with other settings or data. Use the same, or start afresh.")
        overlap_problem, duplicates = overlap(train, held_out, self._twins)
        checks.refuse(_OWNER, [*problems, overlap_problem, augmentation_problem(train, held_out)])

        self.ledger = ledger or DispersionLedger(run)
        self.dashboard = Dashboard(trainer, _OWNER, self.ledger.run.warnings)
        self._assumptions = assumptions.Assumptions(trainer, train, held_out, twins is None, self._ranks, duplicates)
        self._rehearsal = LightningRehearsal(trainer, trainer.train_dataloader.collate_fn)
        self._takes_index = len(inspect.signature(trainer.lightning_module.training_step).parameters) > 1
        self._sizes: list[int] = []
        self._batch_size, self._batch_index, self._reported = 1, 0, -1
        self._is_mean: bool | None = None
        self._centre: dict[Tensor, Tensor] = {}
        if run.is_noisy:
            stack.callback(optimizer.register_observer(lambda update: self._add(update.params, update.gains)).remove)
        else:
            stack.callback(optimizer.register_step_post_hook(self._after_sgd).remove)

    def batch_starts(self, batch: Any, batch_index: int) -> None:
        """Note the size of each micro-batch of the step."""
        if batch_index % self._trainer.accumulate_grad_batches == 0:
            self._sizes = []
        sampler = self._trainer.train_dataloader.batch_sampler
        if type(sampler) is BatchSampler and isinstance(sampler.sampler, Sized):  # a batch may be laid out time first
            self._sizes.append(min(sampler.batch_size, len(sampler.sampler) - batch_index * sampler.batch_size))
        else:
            self._sizes.append(extract_batch_size(batch))
        self._batch_size, self._batch_index = max(self._batch_size, self._sizes[-1]), batch_index

    def find_centre(self) -> None:
        """What the step's gradient would be if each of its examples had the twins' mean gradient."""
        params, twins = self._params(), self._held_out.draw(self._twins, self._seed("twins"))
        centre = filled(params, [None] * len(params))
        with self._rehearsal.isolated(thorough=self._is_mean is None):
            if self._is_mean is None:
                self._is_mean = self._loss_is_mean(twins, params)
            count = (len(self._sizes) if self._is_mean else sum(self._sizes)) * self._trainer.world_size
            for chunk in torch.arange(len(twins)).tensor_split(-(-len(twins) // self._batch_size)):
                share = count * (len(chunk) if self._is_mean else 1) / len(twins)
                torch._foreach_add_(centre, self._gradient([twins[i] for i in chunk], params), alpha=share)
        self._centre = dict(zip(params, centre, strict=True))

    def settle(self) -> None:
        """Wait for the device, and note whether training has diverged."""
        self.ledger.run.diverged |= assumptions.has_diverged(self._trainer.lightning_module)

    def report(self) -> None:
        """Publish the current values, unless they are published already."""
        if self._reported != self.ledger.run.updates:
            self._reported = self.ledger.run.updates
            self.settle()
            checks.refuse(_OWNER, [self._rehearsal.problem()])
            values = self.ledger.summary()
            self.dashboard.warn_of(self._assumptions.broken(), self.ledger.run.diverged)
            self.dashboard.publish(values)

    def finish(self) -> None:
        """Publish the last values, with the flatness of the final weights for plain SGD."""
        if not self.ledger.run.is_noisy and self.ledger.run.updates:
            try:
                self.ledger.run.hessian_trace, self._reported = self._hessian_trace(), -1
            except (UnsupportedSetupError, RuntimeError) as error:  # training is done, and must not be lost to this
                self.dashboard.warn(f"{_OWNER} leaves out the flatness of the final weights: {error}", UserWarning)
        self.report()

    def _loss_is_mean(self, twins: list[Any], params: list[Tensor]) -> bool:
        """Exchange the first example of a batch. The gradient's change shrinks with the batch's size only for a mean.

        Penalties and the other examples cancel. Several trials even out the first example's random draws.
        """
        large, streams, ratios = min(max(self._batch_size, 8), 32), self._rehearsal.streams, []
        for trial in range(_TRIALS):
            first, second = (twins[(2 * trial + k) % len(twins)] for k in (0, 1))
            streams.seed(self._seed(f"trial {trial}"))
            changes = []
            for size in (2, large):
                grads = []
                for example in (first, second):
                    with streams.forked():
                        grads.append(self._gradient([example, *[second] * (size - 1)], params))
                changes.append(float(norm(subtract(*grads))))
            if min(changes) > 0:
                ratios.append(changes[1] / changes[0])
        return not ratios or statistics.median(ratios) < (2 / large) ** 0.5

    def _gradient(self, examples: Sequence[Any], params: list[Tensor]) -> list[Tensor]:
        return gradient(self._loss(examples), params, self._rehearsal.scale)

    def _hessian_trace(self) -> float:
        """Of the mean training loss. Each probe takes a batch of its own, which keeps the estimate unbiased."""
        size, probes = min(self._batch_size, len(self._train.indices)), []
        generator = torch.Generator().manual_seed(self._seed("signs"))
        with (
            self._rehearsal.isolated(thorough=False),
            sdpa_kernel(SDPBackend.MATH),
        ):  # the others have no second derivative
            for probe in range(self.ledger.run.num_probes):
                seed = self._seed(f"probe {probe}")
                loss = self._loss(self._train.draw(choose(self._train, size, seed, "batch"), seed))
                if loss is not None:
                    probes.append(float(hessian_probe(loss, self._params(), generator)))
        return sum(probes) / max(len(probes), 1) / self._rehearsal.weight / (1 if self._is_mean else size)

    def _loss(self, examples: Sequence[Any]) -> Tensor | None:
        arguments = (self._batch_index,) if self._takes_index else ()
        context = Context(self._rehearsal.collator, self._batch_index, arguments)
        micro = MicroBatch(len(examples), self._rehearsal.module.device, list(examples), context)
        try:
            with torch.compiler.set_stance("force_eager"):
                return self._rehearsal.loss(micro, self._rehearsal.prepare(micro, examples))
        except UnsupportedSetupError:
            raise
        except Exception as error:
            raise UnsupportedSetupError(
                f"The training step fails on a side batch of {len(examples)} examples ({type(error).__name__}: "
                f"{error}). {_OWNER} needs a step that takes batches of any size, of twins too, at any time."
            ) from error

    def _after_sgd(self, optimizer: Any, *_: Any) -> None:
        rates = {p: float(group["lr"]) for group in optimizer.param_groups for p in group["params"] if p.requires_grad}
        self._add(list(rates), list(rates.values()))

    def _add(self, params: list[Tensor], gains: list[float]) -> None:
        offsets = subtract(filled(params, [p.grad for p in params]), [self._centre[p] for p in params])
        squares = inner(offsets, offsets)
        self.ledger.add(upload(gains, squares.device).square() @ squares, squares.sum(), sum(map(torch.numel, params)))
        self._centre = {}

    def _params(self) -> list[Tensor]:
        groups = self._trainer.optimizers[0].param_groups
        return [p for group in groups for p in group["params"] if p.requires_grad]

    def _seed(self, role: str) -> int:
        return derive_seed("dispersion", role, self.ledger.run.seed, self.ledger.run.updates)


_SETTINGS = ("num_twins", "domain_kl", "subgaussian", "seed", "is_noisy")


def _optimizer_problem(trainer: Any, settings: DispersionRun) -> str | None:
    optimizer = trainer.optimizers[0] if trainer.optimizers else None
    if isinstance(optimizer, NoiseOptimizer):
        return None
    if type(optimizer) is not torch.optim.SGD or any(group["momentum"] for group in optimizer.param_groups):
        return (
            f"The optimizer is {type(optimizer).__name__}, with momentum or other state. Use `LangevinDynamics`, "
            "`NoisyOptimizer`, or `torch.optim.SGD` without momentum."
        )
    if settings.domain_kl is not None:
        return "The domain-adaptation bound needs noise. Use `LangevinDynamics`, or leave `domain_kl` out."
    return None
