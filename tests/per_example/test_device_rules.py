"""Rules for the nodes that only CUDA or MPS make, on mocks with just the real nodes' fields."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from lightning_cmi._per_example.rules import RULES

MEAN, VARIANCE = torch.linspace(-1, 1, 4), torch.linspace(0.5, 2, 4)
GEOMETRY = {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 1), "groups": 1}
STATISTICS = {
    "running_mean": MEAN,
    "running_var": VARIANCE,
    "training": False,
    "epsilon": 0.1,
    "eps": 0.1,
}


def batch_norm(x, weight, bias):
    return F.batch_norm(x, MEAN, VARIANCE, weight, bias, eps=0.1)


#: The layer, and the shapes of its weight and bias. Inputs are (3, 4, 5, 6).
LAYERS = {
    "LinearBackward0": (F.linear, [(2, 6), (2,)]),
    "FusedRmsNormBackward0": (lambda x, weight: F.rms_norm(x, (5, 6), weight, 0.1), [(5, 6)]),
    "CudnnBatchNormBackward0": (batch_norm, [(4,), (4,)]),
    "MiopenBatchNormBackward0": (batch_norm, [(4,), (4,)]),
    "NativeBatchNormLegitNoTrainingBackward0": (batch_norm, [(4,), (4,)]),
    "MpsConvolutionBackward0": (lambda *x: F.conv2d(*x, **GEOMETRY), [(2, 4, 3, 3), (2,)]),
    "MpsConvolutionTransposeBackward0": (
        lambda *x: F.conv_transpose2d(*x, **GEOMETRY),
        [(4, 2, 3, 3)],
    ),
    "ConvolutionOverrideableBackward0": (lambda *x: F.conv2d(*x, **GEOMETRY), [(2, 4, 3, 3), (2,)]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_rule_gives_each_examples_gradient(name):
    if not hasattr(torch._C._functions, name):
        pytest.skip("this release of torch has no such node")
    torch.manual_seed(0)
    (layer, shapes), x = LAYERS[name], torch.randn(3, 4, 5, 6)
    params = [torch.randn(shape, requires_grad=True) for shape in shapes]
    output_grad = torch.randn_like(layer(x, *params))
    values = {"input": x, "self": x, "transposed": False, **GEOMETRY, **STATISTICS}
    values["result1"] = (x.square().mean((2, 3), keepdim=True) + 0.1).rsqrt()
    fields = [
        field
        for field in dir(getattr(torch._C._functions, name))
        if field.startswith(("_saved", "_raw_saved"))
    ]
    node = SimpleNamespace(**{field: values.get(field.split("saved_")[1]) for field in fields})
    node.name, node._input_metadata = lambda: name, [output_grad]
    for input_index, param in enumerate(params, 1):
        recipe = RULES[name](node, input_index, param.shape)
        pieces = [
            tensor.reshape(3, -1, *tensor.shape[tensor.ndim - dims :])
            for tensor, dims in ((output_grad, recipe.feature_dims), *recipe.saved)
        ]
        expected = [
            torch.autograd.grad(layer(x[i, None], *params), param, output_grad[i, None])[
                0
            ].flatten()
            for i in range(3)
        ]
        torch.testing.assert_close(
            recipe.build(*pieces).dense(), torch.stack(expected), rtol=1e-4, atol=1e-4
        )
