"""The usual ways to get the same per-pair numbers, and the optimizer against its parts."""

import warnings

import torch
import torch.nn.functional as F
from opacus import GradSampleModule
from torch.func import functional_call, grad, vmap

from lightning_cmi import LangevinDynamics
from tests.benchmarks.models import images, mlp
from tests.benchmarks.turns import now

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def with_vmap(net):
    """A function from a batch to each parameter's per-example gradients, by ``torch.func``."""
    params = {name: p.detach() for name, p in net.named_parameters()}
    each = vmap(
        grad(lambda p, x, y: F.cross_entropy(functional_call(net, p, x[None]), y[None])),
        (None, 0, 0),
    )
    return lambda x, y: list(each(params, x, y).values())


def with_opacus(net):
    """A function from a batch to each parameter's per-example gradients, by Opacus's hooks."""
    wrapped = GradSampleModule(net, loss_reduction="sum")

    def gradients(x, y):
        wrapped.zero_grad(set_to_none=True)
        F.cross_entropy(wrapped(x), y, reduction="sum").backward()
        return [p.grad_sample for p in net.parameters()]

    return gradients


def seconds(gradients, members, twins, vectors, chunk):
    """The time that ‖δ‖², ⟨ε, δ⟩, ‖g‖² and ⟨G, g⟩ take for all pairs, in chunks of pairs.

    ``vectors`` holds each parameter's ε and G, as a tensor of shape (2, its size).
    """
    start = now()
    for first in range(0, len(members), chunk):
        both = gradients(
            *map(
                torch.cat,
                zip(members[first : first + chunk], twins[first : first + chunk], strict=True),
            )
        )
        for rows, (noise, whole) in zip(both, vectors, strict=True):
            member, twin = rows.flatten(1).chunk(2)
            shift = twin.sub_(member)
            _ = shift.norm(dim=1), shift @ noise, member.norm(dim=1), member @ whole
    return now() - start


def rivals(make_net):
    """For each rival, its best time on 256 pairs and the chunk size that gave it."""
    warnings.simplefilter("ignore")
    members, twins = images(256), images(256)
    for data in (members, twins):
        data.tensors = tuple(tensor.to(DEVICE) for tensor in data.tensors)
    results = {}
    for name, make in (("vmap(grad)", with_vmap), ("Opacus", with_opacus)):
        net = make_net().to(DEVICE)
        vectors = [torch.randn(2, p.numel(), device=DEVICE) for p in net.parameters()]
        gradients = make(net)
        times = {
            chunk: seconds(gradients, members, twins, vectors, chunk)
            for chunk in (1, 2, 4, 8, 16, 64, 256)
        }
        best = min(times, key=times.get)
        results[name] = (
            sum(seconds(gradients, members, twins, vectors, best) for _ in range(3)) / 3,
            best,
        )
    return results


def optimizer_ratios():
    """Two ratios of the time of `LangevinDynamics` on the paper's MLP.

    The first is over SGD plus drawing the noise, and the second over that plus adding the noise.
    """
    params = list(mlp().to(DEVICE).parameters())
    for p in params:
        p.grad = torch.randn_like(p)
    ours, sgd = LangevinDynamics(params, 1e-3, beta=1e4), torch.optim.SGD(params, 1e-3)

    def draws():
        sgd.step()
        return [torch.randn_like(p) for p in params]

    def adds():
        for p, noise in zip(params, draws(), strict=True):
            p.data.add_(noise, alpha=1e-4)

    totals = [0.0, 0.0, 0.0]
    for repeat in range(510):
        for side, step in enumerate((ours.step, draws, adds)):
            start = now()
            step()
            elapsed = now() - start
            if repeat >= 10:  # the first ones warm up
                totals[side] += elapsed
    langevin, drawing, adding = totals
    return langevin / drawing, langevin / adding
