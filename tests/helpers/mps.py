"""An imitation of Apple's MPS device on the CPU, under which ``Trainer(accelerator="mps")`` runs.

Tests enter `imitated_mps`. Tensors stay in host memory. Those "on the device" have a mark on their
storage, and give ``mps:0`` as their device. The imitation is strict where MPS is:

- It has no float64, and no copy between it and the host may convert from or to float64.
- It lacks the operators for which the installed torch lists a CPU kernel and none for MPS.
- Its tensors do not mix with the host's, except with scalars.
- Empty memory holds NaN, and a product with ``beta=0`` lets that through.

It cannot see which operators a kernel calls in its turn, and it draws from the CPU's global random
stream.
"""

import functools
import math
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import torch
import torchgen
import yaml
from pytorch_lightning.accelerators import MPSAccelerator
from torch import Tensor
from torch._C import _functorch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
MPS = torch.device("mps", 0)
CPU = torch.device("cpu")
#: The dtypes that MPS lacks.
_WIDE = (torch.float64, torch.complex128)
#: The operators that return memory without setting it.
_EMPTY = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)
#: The products that add `beta` times their first argument.
_WITH_BETA = (
    aten.baddbmm,
    aten.baddbmm_,
    aten.addbmm,
    aten.addbmm_,
    aten.addmm,
    aten.addmm_,
    aten.addmv,
    aten.addmv_,
)
#: The operators that may mix devices: they take indices from the host, or only compare or copy.
_MIXING = (
    aten.index,
    aten.index_put,
    aten.index_put_,
    aten._index_put_impl_,
    aten.copy_,
    aten.is_same_size,
)
#: Torch picks these kernels only because the tensors are really on the CPU. MPS would get others.
_CPU_CHOICES = ("mkldnn_", "_scaled_dot_product_flash_attention_for_cpu", "_fused_sdp_choice")
#: The functions of torch, and the methods of a tensor, that make a new tensor on a given device.
_FACTORIES = (
    *("tensor", "as_tensor", "scalar_tensor", "empty", "empty_strided", "zeros", "ones", "full"),
    *("eye", "arange", "linspace", "rand", "randn", "randint", "normal", "randperm"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
)
_METHODS = ("new_tensor", "new_empty", "new_zeros", "new_ones", "new_full")


@functools.cache
def missing_operators():
    """The names of the operators that MPS lacks, such as ``special_log_ndtr``.

    They are read from the table that torch's dispatcher is generated from.
    """
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    entries = {
        entry["func"].split("(")[0]: entry for entry in yaml.load(table.read_text("utf-8"), loader)
    }

    def backends(entry):
        own = {name.strip() for names in entry.get("dispatch", {}) for name in names.split(",")}
        if "structured_delegate" in entry:
            return own | backends(entries[entry["structured_delegate"]])
        return own

    def is_missing(found):
        runs_on_any_device = any(name.startswith("Composite") for name in found)
        return "CPU" in found and "MPS" not in found and not runs_on_any_device

    return {name for name, entry in entries.items() if is_missing(backends(entry))}


def _storage(tensor):
    """The memory of a tensor, also inside ``torch.func``, or None if it has none."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def _is_marked(tensor):
    """Whether the tensor is on the device.

    A sparse tensor has no storage. It is taken to be a gradient, and so on the device.
    """
    return getattr(_storage(tensor), "is_on_mps", tensor.is_sparse)


def _is_on_host(tensor):
    """Whether the tensor is known to be on the host. One that torch made itself may be anywhere."""
    return not _is_marked(tensor) and not hasattr(_storage(tensor), "is_anywhere")


def _mark(tensor):
    """Put the tensor on the device, and return it."""
    if tensor.dtype in _WIDE:
        raise TypeError("MPS has no float64.")
    if (storage := _storage(tensor)) is not None:
        storage.is_on_mps = True
    return tensor


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _is_mps(device):
    return torch.device(device).type == "mps"


class _Kernels(TorchDispatchMode):
    """Runs each operator on the CPU, if MPS would run it, and marks its results."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()
        #: Where a new tensor goes if its maker names no device.
        self.default_device = CPU
        self._target = None

    @contextmanager
    def making_on(self, device):
        """Inside, operators make new tensors on this device, from whatever inputs."""
        before = self._target
        self._target = device
        try:
            yield
        finally:
            self._target = before

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = _tensors((args, kwargs))
        if self._target is None and any(map(_is_marked, inputs)):
            return self._on_device(op, args, kwargs, inputs)
        result = op(*args, **kwargs)
        if self._target is not None and _is_mps(self._target):
            _place(op, result)
        elif self._target is None and not inputs and isinstance(result, Tensor):
            # Torch's own code made this beside some tensor, whose mark it could not see.
            result.untyped_storage().is_anywhere = True
        return result

    def _on_device(self, op, args, kwargs, inputs):
        """Run an operator that has an input on the device, or raise as MPS would."""
        on_host = [tensor for tensor in inputs if _is_on_host(tensor)]
        name = op.name().removeprefix("aten::")
        packet = op.overloadpacket
        self.counts[name] += 1
        if name in missing_operators() and not name.startswith(_CPU_CHOICES):
            raise NotImplementedError(f"MPS has no kernel for {name}.")
        if packet is aten.copy_ and any(tensor.dtype in _WIDE for tensor in inputs):
            raise TypeError("A copy between MPS and the host cannot convert float64.")
        if packet not in _MIXING and any(tensor.ndim for tensor in on_host):
            raise RuntimeError(f"{name} got tensors on both MPS and the host.")
        if packet in _WITH_BETA and kwargs.get("beta") == 0:
            kwargs = {**kwargs, "beta": torch.finfo(args[0].dtype).tiny}  # 0 × NaN is NaN
        is_first_on_host = bool(args) and any(args[0] is tensor for tensor in on_host)
        if packet is aten.copy_ and is_first_on_host:
            return op(*args, **kwargs)
        if packet in _MIXING and is_first_on_host:
            raise RuntimeError(f"{name} got a tensor on the host, and indices or values on MPS.")
        result = op(*args, **kwargs)
        if any(result is tensor for tensor in on_host):
            raise RuntimeError(f"{name} writes a result from MPS into a tensor on the host.")
        return _place(op, result)


def _place(op, result):
    """Put an operator's results on the device."""
    for tensor in _tensors(result):
        _mark(tensor)
        if op.overloadpacket in _EMPTY and tensor.is_floating_point():
            tensor.fill_(math.nan)
    return result


class _Copy(torch.autograd.Function):
    """A copy to the other side. Its gradient comes back."""

    @staticmethod
    def forward(ctx, tensor, kernels):
        ctx.kernels = kernels
        with kernels.making_on(CPU if _is_marked(tensor) else MPS):
            return tensor.clone()

    @staticmethod
    def backward(ctx, grad):
        return _Copy.apply(grad, ctx.kernels), None


def _moving(kernels):
    """The replacement for ``Tensor.to``."""

    def to(tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            device = args[0].device
            dtype = args[0].dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        dtype = dtype or tensor.dtype
        if device is None or _is_mps(device) == _is_marked(tensor):
            return torch._C.TensorBase.to(tensor, dtype, copy=copy)
        if tensor.dtype in _WIDE or dtype in _WIDE:
            raise TypeError("A copy between MPS and the host cannot convert float64.")
        return _Copy.apply(torch._C.TensorBase.to(tensor, dtype), kernels)

    return to


def _making(make, kernels):
    """The replacement for a function such as ``torch.zeros``, which takes ``device="mps"``."""

    def made(*args, device=None, **kwargs):
        source = args[0] if args and isinstance(args[0], Tensor) else None
        if source is not None and make.__name__ == "as_tensor":
            return source.to(device=device, dtype=kwargs.get("dtype"))
        if device is None:
            device = kernels.default_device if source is None else source.device
        if not _is_mps(device):
            with kernels.making_on(device):
                return make(*args, device=device, **kwargs)
        with kernels.making_on(MPS):
            return _mark(make(*args, device=CPU, **kwargs))

    return made


def _numpy(tensor, *, force=False):
    """The replacement for ``Tensor.numpy``."""
    if _is_marked(tensor) and not force:
        raise TypeError("A tensor on MPS cannot be converted to NumPy.")
    return torch._C.TensorBase.numpy(tensor, force=force)


_RealGenerator = torch.Generator


class _AnyGenerator(type):
    """Keeps ``isinstance(generator, torch.Generator)`` true while that class is replaced."""

    def __instancecheck__(cls, instance):
        return isinstance(instance, _RealGenerator)


class _Generator(metaclass=_AnyGenerator):
    """The replacement for ``torch.Generator``. It gives a CPU generator for every device."""

    def __new__(cls, device="cpu"):
        return _RealGenerator()


@contextmanager
def imitated_mps():
    """A context in which MPS is imitated. It gives a count, by name, of the operators run there."""
    kernels = _Kernels()

    def making_tensors_on_mps():
        """The set-ups' losses make their tensors without naming a device."""
        return mock.patch.object(kernels, "default_device", MPS)

    on_tensor = {
        "device": property(lambda tensor: MPS if _is_marked(tensor) else CPU),
        "is_mps": property(_is_marked),
        "is_cpu": property(lambda tensor: not _is_marked(tensor)),
        "to": _moving(kernels),
        "cpu": lambda tensor: tensor.to(CPU),
        "numpy": _numpy,
        **{name: _making(getattr(Tensor, name), kernels) for name in _METHODS},
    }
    on_torch = {name: _making(getattr(torch, name), kernels) for name in _FACTORIES}
    random_state = {
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        # Whoever sets this state also sets the CPU's, which is the same stream here.
        "set_rng_state": lambda state, device=None: None,
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(Tensor, **on_tensor))
        stack.enter_context(mock.patch.multiple(torch, Generator=_Generator, **on_torch))
        stack.enter_context(mock.patch.multiple(torch.mps, **random_state))
        stack.enter_context(mock.patch("torch.backends.mps.is_available", lambda: True))
        stack.enter_context(
            mock.patch.object(MPSAccelerator, "is_available", staticmethod(lambda: True))
        )
        stack.enter_context(
            mock.patch(
                "lightning_fabric.accelerators.mps.MPSAccelerator.is_available", lambda: True
            )
        )
        stack.enter_context(mock.patch("tests.helpers.device.context", making_tensors_on_mps))
        stack.enter_context(kernels)
        yield kernels.counts
