"""What is particular to a Trainer whose optimizer comes from Opacus: its problems, and its warnings."""

from collections.abc import Sequence
from typing import Any

import torch

from lightning_cmi._base.opacus import opacus_class
from lightning_cmi._optim.opacus import VIRTUAL_BATCHES, private_optimizer_problems

NOT_PRIVATE = (
    "The values that lightning-cmi logs, and its state in checkpoints, are computed from single examples without "
    "noise. The run's privacy guarantee does not cover them. Do not release them with the model."
)
REPLAYED = (
    "This fit draws the same random numbers as an earlier fit of the run, since Opacus's generators are not in the "
    "checkpoint and were seeded as before. Its noise or batches then repeat, which neither the bounds nor Opacus's "
    "accountant allow for. Give a resumed run a new seed."
)
_LOOK_AHEAD = 2**18  # random numbers


def private_problems(trainer: Any, engine: str) -> list[str]:
    """Why this Opacus run cannot be measured with this ``engine``."""
    loader = trainer.train_dataloader
    found = private_optimizer_problems(trainer.optimizers[0], trainer.world_size)
    if opacus_class(getattr(loader, "batch_sampler", None)) == "BatchSplittingSampler":
        found.append(VIRTUAL_BATCHES)
    if getattr(getattr(loader, "collate_fn", None), "rand_on_empty", False):
        found.append(
            "`rand_on_empty=True` trains on a made-up example in place of an empty batch. Turn it off."
        )
    if engine not in ("auto", "per_example"):
        found.append(
            f"Opacus clips each example's gradient, which `engine={engine!r}` does not. Use `engine='auto'`."
        )
    if trainer.precision == "16-mixed":
        found.append(
            "Opacus clips gradients that a GradScaler has scaled. Use `precision='32-true'`."
        )
    elif trainer.precision == "bf16-mixed" and engine == "auto":
        found.append(
            "Mixed precision rounds each example's gradient differently in each batch. Use `precision='32-true'`, or "
            "accept that rounding with `engine='per_example'`."
        )
    return found


def mark_streams(trainer: Any, earlier: Sequence[int]) -> tuple[list[int], bool]:
    """A number that each of Opacus's generators is about to give, and whether an ``earlier`` fit's mark comes again.

    A mark lies a little way ahead, within the next draw, so that a stream is recognised also if it is slightly shifted.
    """
    optimizer, sampler = trainer.optimizers[0], trainer.train_dataloader.batch_sampler
    draws = [
        (optimizer.generator, optimizer.params[0].device, sum(p.numel() for p in optimizer.params))
    ]
    if opacus_class(sampler):
        draws.append((sampler.generator, torch.device("cpu"), sampler.num_samples))
    marks, is_repeated = [], False
    for generator, device, size in draws:
        numbers = torch.empty(_LOOK_AHEAD, dtype=torch.int32, device=device).random_(
            generator=_copy(generator, device)
        )
        pairs = (numbers[:-1].long() << 31 | numbers[1:]).cpu()
        marks.append(int(pairs[min(size, 4096) - 1]))
        is_repeated |= any(bool((pairs == mark).any()) for mark in earlier)
    return marks, is_repeated


def _copy(generator: torch.Generator | None, device: torch.device) -> torch.Generator:
    """Without a generator, Opacus draws from the device's global one."""
    if generator is not None:
        return torch.Generator(generator.device).set_state(generator.get_state())
    state = (
        torch.get_rng_state()
        if device.type == "cpu"
        else torch.get_device_module(device).get_rng_state(device)
    )
    return torch.Generator(device).set_state(state)
