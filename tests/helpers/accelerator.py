"""Imitations, on the CPU, of what accelerators do differently."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_cmi._measure.checks import ledger, tolerance


def tf32(x):
    """Ten bits of the mantissa, rounded to nearest."""
    return ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


class _Rounded(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: tf32(x))
    backward = staticmethod(lambda ctx, grad: tf32(grad))


def with_tf32(net):
    """Rounds the factors of each linear or convolutional layer's product, and its gradients.

    A GPU also adds in another order for another batch size. A relative error of 1e-7 stands for
    that.
    """

    def before(layer, inputs):
        x = inputs[0]
        order = torch.randn(x.shape[1:], generator=torch.Generator().manual_seed(len(x)))
        return _Rounded.apply(x * (1 + 2e-7 * order))

    for layer in net.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            layer.register_forward_pre_hook(before)
    return net


@torch.library.custom_op("imitation::attention", mutates_args=())
def _fused(query: Tensor, key: Tensor, value: Tensor, dropout_p: float) -> tuple[Tensor, Tensor]:
    seed = torch.randint(2**62, ())
    return _attend(query, key, value, dropout_p, seed), seed


def _attend(query, key, value, p, seed):
    weights = (query @ key.mT / query.shape[-1] ** 0.5).softmax(-1)
    kept = torch.rand(weights.shape, generator=torch.Generator().manual_seed(int(seed))) > p
    return weights * kept / (1 - p) @ value


def _remember(ctx, inputs, output):
    ctx.save_for_backward(*inputs[:3], output[1])
    ctx.p = inputs[3]


def _differentiate(ctx, grad, _):
    with torch.enable_grad():
        inputs = [x.detach().requires_grad_() for x in ctx.saved_tensors[:3]]
        return *torch.autograd.grad(
            _attend(*inputs, ctx.p, ctx.saved_tensors[3]), inputs, grad
        ), None


_fused.register_autograd(_differentiate, setup_context=_remember)


@contextmanager
def fused_attention():
    """As on CUDA, attention hides its dropout mask, unless the fused kernels are switched off."""
    real = F.scaled_dot_product_attention

    def attention(query, key, value, attn_mask=None, dropout_p=0.0, *rest, **options):
        if dropout_p and torch.backends.cuda.mem_efficient_sdp_enabled():
            return _fused(query, key, value, dropout_p)[0]
        return real(query, key, value, attn_mask, dropout_p, *rest, **options)

    with mock.patch.object(F, "scaled_dot_product_attention", attention):
        yield


@contextmanager
def deferred_checks(*, declares_tf32=False):
    """As on an accelerator, the outcomes of checks are not read between logging steps.

    With ``declares_tf32``, torch's flags also seem to allow TF32.
    """
    products = mock.patch.object(tolerance, "product_dtype", lambda *_: torch.float16)
    with (
        mock.patch.object(ledger, "is_free_to_read", lambda device: False),
        products if declares_tf32 else nullcontext(),
    ):
        yield
