"""The problems and the warnings of a Trainer whose optimizer comes from Opacus.

``ShiftCallback`` asks for them when training starts. The optimizer itself is adapted in
``_optim/opacus.py``.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_cmi._base.opacus import opacus_class
from lightning_cmi._optim.opacus import VIRTUAL_BATCHES, private_optimizer_problems

NOT_PRIVATE = (
    "The values that lightning-cmi logs, and its state in checkpoints, are computed from single "
    "examples without noise. The run's privacy guarantee does not cover them. Do not release them "
    "with the model."
)
REPLAYED = (
    "This fit draws the same random numbers as an earlier fit of the run, since Opacus's "
    "generators are not in the checkpoint and were seeded as before. Its noise or batches then "
    "repeat, which neither the bounds nor Opacus's accountant allow for. Give a resumed run a new "
    "seed."
)
#: How many of a stream's next numbers are searched for an earlier fit's mark. They take 1 MiB.
_LOOK_AHEAD = 2**18
#: How far ahead in its stream a mark lies at most. It must be well within ``_LOOK_AHEAD``.
_MAX_MARK_POSITION = 4096


class _Stream(NamedTuple):
    """One of Opacus's sources of random numbers: that of the noise, or that of the batches."""

    #: None if Opacus draws from the device's global generator.
    generator: torch.Generator | None
    device: torch.device
    numbers_per_step: int


def private_problems(trainer: Any, engine: str) -> list[str]:
    """The reasons why this Opacus run cannot be measured with the user's choice of ``engine``."""
    loader = trainer.train_dataloader
    found = private_optimizer_problems(trainer.optimizers[0], trainer.world_size)
    if opacus_class(getattr(loader, "batch_sampler", None)) == "BatchSplittingSampler":
        found.append(VIRTUAL_BATCHES)
    if getattr(getattr(loader, "collate_fn", None), "rand_on_empty", False):
        found.append(
            "`rand_on_empty=True` trains on a made-up example in place of an empty batch. "
            "Turn it off."
        )
    if engine not in ("auto", "per_example"):
        found.append(
            f"Opacus clips each example's gradient, which `engine={engine!r}` does not. "
            "Use `engine='auto'`."
        )
    if trainer.precision == "16-mixed":
        found.append(
            "Opacus clips gradients that a GradScaler has scaled. Use `precision='32-true'`."
        )
    elif trainer.precision == "bf16-mixed" and engine == "auto":
        found.append(
            "Mixed precision rounds each example's gradient differently in each batch. Use "
            "`precision='32-true'`, or accept that rounding with `engine='per_example'`."
        )
    return found


def mark_streams(trainer: Any, earlier: Sequence[int]) -> tuple[list[int], bool]:
    """Mark Opacus's random streams, so that a later fit can tell if it repeats them.

    A mark is a number that a stream is about to give. It lies a little way ahead, within the next
    step's draw, so that the stream is recognised also if it is slightly shifted. Marks are never
    negative, which leaves the negative entries of ``Run.marks`` to the seeds of a PoissonSampler.

    Args:
        trainer: The Trainer, when training starts.
        earlier: The marks of the run's earlier fits.

    Returns:
        One mark for each stream, and whether a stream is about to give an earlier mark again.
    """
    marks = []
    is_repeated = False
    for stream in _streams(trainer):
        upcoming = _upcoming_numbers(stream)
        position = min(stream.numbers_per_step, _MAX_MARK_POSITION) - 1
        marks.append(int(upcoming[position]))
        if any((upcoming == mark).any() for mark in earlier):
            is_repeated = True
    return marks, is_repeated


def _streams(trainer: Any) -> list[_Stream]:
    optimizer = trainer.optimizers[0]
    sampler = trainer.train_dataloader.batch_sampler
    num_weights = sum(param.numel() for param in optimizer.params)
    streams = [_Stream(optimizer.generator, optimizer.params[0].device, num_weights)]
    if opacus_class(sampler):
        streams.append(_Stream(sampler.generator, torch.device("cpu"), sampler.num_samples))
    return streams


def _upcoming_numbers(stream: _Stream) -> Tensor:
    """What a stream gives next, (_LOOK_AHEAD - 1,), on the host. The stream does not advance.

    Each entry joins two successive numbers of 31 bits, so that none recurs by chance.
    """
    numbers = torch.empty(_LOOK_AHEAD, dtype=torch.int32, device=stream.device)
    numbers.random_(generator=_copy_of_generator(stream))
    return (numbers[:-1].long() << 31 | numbers[1:]).cpu()


def _copy_of_generator(stream: _Stream) -> torch.Generator:
    if stream.generator is not None:
        return torch.Generator(stream.generator.device).set_state(stream.generator.get_state())
    if stream.device.type == "cpu":
        state = torch.get_rng_state()
    else:
        state = torch.get_device_module(stream.device).get_rng_state(stream.device)
    return torch.Generator(stream.device).set_state(state)
