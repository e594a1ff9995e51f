"""A stand-in for Apple's MPS: a device that computes on the CPU, refuses float64, and refuses to mix devices."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import symnet
from tests.backends import on_torch_backends, using

# The one other device on which a CPU build of torch runs autograd.
DEVICE = torch.device("meta")


class OnDevice(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        if values.dtype in (torch.float64, torch.complex128):
            raise TypeError("this device has no float64")
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=DEVICE
        )
        tensor.values_on_cpu = values
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise AssertionError("the device is used outside its mode")


class Kernels(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        on_device = any(isinstance(tensor, OnDevice) for tensor in tensors)
        if on_device and func is not torch.ops.aten.copy_.default:
            assert not [tensor for tensor in tensors if tensor.is_cpu and tensor.ndim], f"{func} mixes devices"
        if kwargs.get("device") is not None:
            on_device, kwargs["device"] = kwargs["device"] == DEVICE, torch.device("cpu")
        args, kwargs = tree_map(lambda leaf: getattr(leaf, "values_on_cpu", leaf), (args, kwargs))
        result = func(*args, **kwargs)
        return tree_map(lambda leaf: OnDevice(leaf) if on_device and torch.is_tensor(leaf) else leaf, result)


class Literals(TorchFunctionMode):
    """`torch.tensor` fills its result out of a dispatch mode's sight."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.tensor and kwargs.get("device") == DEVICE:
            return func(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        return func(*args, **kwargs)


FORMULA = "k*sqrt(x)/3 + sinh(x)^2 - x!"
OPTIONS = {
    "plain": {},
    "tuned": {"trainable": "units"},
    "paper": {"ops": "paper"},
    "complex": {"parameters": {"k": 1 + 2j}},
}


@on_torch_backends
@pytest.mark.parametrize("kind", OPTIONS)
def test_a_module_moves_there_computes_in_float32_and_comes_back(backend, kind):
    formula = "k*x^2 + 1" if kind == "complex" else FORMULA
    net = using(backend, symnet.compile(formula, **{"parameters": {"k": 1.5}} | OPTIONS[kind]))
    x = torch.tensor([0.5, 3.0])
    expected, weights = net(x), {name: raw.clone() for name, raw in net.units.state_dict().items()}
    (slope,) = torch.autograd.grad(expected.real.sum(), net.params["k"])
    with Literals(), Kernels():
        model = torch.nn.Sequential(net).to(DEVICE)
        result = model(x.to(DEVICE))
        result.real.sum().backward()
        assert result.device == net.params["k"].device == net.device == DEVICE
        from_number = net([3])
        assert (from_number.device, from_number.dtype) == (DEVICE, expected.dtype)
        result, from_number = result.cpu(), from_number.cpu()
        model.cpu()
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(from_number, expected[1:])
    torch.testing.assert_close(net.params["k"].grad, slope.to(net.params["k"].dtype))
    torch.testing.assert_close(net.units.state_dict(), weights, rtol=0, atol=0)
    assert net.device.type == "cpu"


def test_unfrozen_units_train_from_there():
    net = symnet.compile("x*x + x").unfreeze()
    x = torch.tensor([0.5, 3.0])
    expected = torch.autograd.grad(net(x).sum(), list(net.parameters()))
    with Literals(), Kernels():
        net.to(DEVICE)(x.to(DEVICE)).sum().backward()
    torch.testing.assert_close([raw.grad for raw in net.parameters()], list(expected), rtol=1e-6, atol=0)
