"""Each way of calling a module, as a function that gives its values and their derivatives at some rows."""

import os

import numpy as np
import torch
from torch import func

import symnet
from benchmarks.exported_c import built

# For a longer run: how many times as many random formulas to take.
SCALE = int(os.environ.get("FORMULAS_SCALE", "1"))


class Tagged(torch.Tensor):
    """A subclass, as libraries for units or for labels make."""


def _table(values, rows):
    return values.detach().as_subclass(torch.Tensor).reshape(rows, -1)


def _by_autograd(function, columns):
    """Shapes (rows, outputs) and (rows, outputs, inputs)."""
    columns = [column.detach().clone().requires_grad_() for column in columns]
    values = function(*columns).reshape(len(columns[0]), -1)
    # A formula may be flat.
    values = values if values.requires_grad else values.detach().requires_grad_()
    slopes = [
        torch.stack(torch.autograd.grad(values, columns, seed.expand_as(values), True, materialize_grads=True), -1)
        for seed in torch.eye(values.shape[1], dtype=values.dtype)
    ]
    return _table(values, len(values)), torch.stack(slopes, 1).as_subclass(torch.Tensor)


def _by_jacobian(convert, net, columns):
    """For a way of calling that has no autograd."""
    rows = len(columns[0])
    values, slopes = (_table(torch.as_tensor(convert(each, columns)), rows) for each in (net, net.jacobian()))
    return values, slopes.reshape(rows, -1, len(columns))


def _by_func(jacobian, net, columns):
    rows, slopes = len(columns[0]), func.vmap(jacobian(net, tuple(range(len(columns)))))(*columns)
    return _table(func.vmap(net)(*columns), rows), torch.stack([_table(part, rows) for part in slopes], -1)


def _harmless(columns):
    """A tracer must not learn from its example which rows need the fallback."""
    return tuple(torch.ones_like(column).requires_grad_() for column in columns)


def compiled(net, columns):
    # Inductor takes seconds for each formula. The other back end makes the same graphs, and runs them as they are.
    function = torch.compile(net, fullgraph=True, backend="inductor" if SCALE > 1 else "aot_eager")
    with torch._functorch.config.patch(donated_buffer=False):
        return _by_autograd(function, columns)


def in_c(net, columns):
    outputs = net(*(column[:1] for column in columns)).numel()
    return built(symnet.to_c(net, dtype=columns[0].dtype))(torch.stack(columns, 1).numpy(), outputs)


def in_onnx(net, columns):
    import onnxruntime

    example = tuple(column.detach() for column in _harmless(columns))
    batch = [{0: torch.export.Dim("batch")}] * len(example)
    model = torch.onnx.export(net.eval(), example, dynamo=True, dynamic_shapes=batch, verbose=False).model_proto
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return session.run(None, {i.name: np.asarray(c) for i, c in zip(session.get_inputs(), columns, strict=True)})[0]


def _under_a_dispatch_mode(net, columns):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Passing(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            # NumPy clears the CPU's flags, so this call has none to read, as on a GPU.
            np.add(np.ones(2), 1)
            return result

    with Passing():
        return _by_autograd(net, columns)


# (module, a tensor for each input) -> values, derivatives
WAYS = {
    "eager": _by_autograd,
    "fused": lambda net, columns: _by_autograd(net.fuse("torch"), columns),
    "native": lambda net, columns: _by_autograd(net.fuse(), columns),
    "vmap": lambda net, columns: _by_autograd(func.vmap(net), columns),
    "func.grad": lambda net, columns: _by_func(func.jacrev, net, columns),
    "forward mode": lambda net, columns: _by_func(func.jacfwd, net, columns),
    "subclass": lambda net, columns: _by_autograd(lambda *x: net(*(c.as_subclass(Tagged) for c in x)), columns),
    "no flags": _under_a_dispatch_mode,
    "compile": compiled,
    "export": lambda net, columns: _by_autograd(torch.export.export(net, _harmless(columns)).module(), columns),
    "numpy": lambda net, columns: _by_jacobian(lambda each, x: each.numpy()(*(c.numpy() for c in x)), net, columns),
    "to_c": lambda net, columns: _by_jacobian(in_c, net, columns),
}
# Those that take a second or more for each formula.
SLOW = ("native", "compile", "export", "numpy", "to_c")
