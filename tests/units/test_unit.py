import copy
import io
import itertools
import math
import pickle
from fractions import Fraction

import mpmath
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import symnet
from symnet.nn import GNAC, GNALU, NAC
from symnet.trained_ops.kernels import power, sign_of
from symnet.trained_ops.layers import LOG_GOLDEN_RATIO
from symnet.trained_ops.library import load_library, untrained_library
from symnet.trained_ops.unit import StackedUnit

OPERATORS = ["add", "sub", "mul", "div", "sqrt", "cbrt"]
EXTREMES = [0.0, 5e-324, 1e-310, 1e-200, 0.3, 1.0, 7.0, 1e200, 1.7e308, math.inf, math.nan]


def f64(values, grad=False):
    return torch.tensor(values, dtype=torch.float64, requires_grad=grad)


def make_unit(name):
    if name == "stacked":
        generator = torch.Generator().manual_seed(0)
        return StackedUnit([GNALU(2, 3, generator=generator), NAC(3, 1, generator=generator)])
    return untrained_library(0)["mul"] if name == "untrained" else load_library("exact")[name]


@pytest.fixture(
    params=itertools.product(["sub", "div", "cbrt", "untrained", "stacked"], ["freeze", "unfreeze"]), ids=str
)
def unit(request):
    name, state = request.param
    return getattr(make_unit(name), state)()


def operands_for(unit, dtype=torch.float64):
    return (torch.tensor([0.5, 2.0, 30.0], dtype=dtype), torch.tensor([3.0, 0.1, 7.0], dtype=dtype))[: unit.arity]


def raw_weights(weights, gate=None):
    """Raw weights whose effective ones are those given."""
    w_hat = (f64([weights]).atanh() / LOG_GOLDEN_RATIO).clamp(-100, 100)
    raw = {"W_hat": w_hat, "M_hat": torch.full_like(w_hat, 100)}
    return raw if gate is None else {**raw, "G": (f64([gate]).logit() / LOG_GOLDEN_RATIO).clamp(-2000, 2000)}


class KernelLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", OPERATORS[:5])
def test_an_exact_unit_runs_one_kernel(name):
    unit = make_unit(name)
    operands = operands_for(unit)
    with KernelLog() as log:
        unit(*operands)
    assert log.names == [name]
    assert isinstance(unit, GNALU if unit.multiplicative else GNAC)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(("name", "donor"), [("add", "sub"), ("mul", "div"), ("sqrt", "cbrt")])
def test_the_kernel_follows_the_weights_and_not_the_name(name, donor, assign):
    unit, donor = make_unit(name), make_unit(donor)
    unit.load_state_dict(donor.state_dict(), assign=assign)
    assert torch.equal(unit(*operands_for(unit)), donor(*operands_for(unit)))


@pytest.mark.parametrize("state", ["freeze", "unfreeze"])
@pytest.mark.parametrize("weights", [(0.3, -0.8), (1, 1 - 1e-9), (-1, -1), (0, 0.5), (-1, 1)])
@pytest.mark.parametrize("gate", [None, 0, 0.25, 1])
def test_other_weights_give_their_formula(state, weights, gate):
    unit = getattr(make_unit("add" if gate is None else "mul"), state)()
    unit.load_state_dict(raw_weights(weights, gate))
    a, b = operands_for(unit)
    total = weights[0] * a + weights[1] * b
    expected = total if gate is None else gate * total + (1 - gate) * a ** weights[0] * b ** weights[1]
    torch.testing.assert_close(unit(a, b), expected, rtol=1e-14, atol=0)


@pytest.mark.parametrize("name", OPERATORS)
def test_unfrozen_agrees_with_frozen_at_every_magnitude(name):
    unit = make_unit(name)
    values = EXTREMES if name in ("mul", "div") else [*EXTREMES, -0.0, -2.5, -1.7e308]
    operands = f64(list(itertools.product(values, repeat=unit.arity))).unbind(-1)
    frozen = unit(*operands)
    torch.testing.assert_close(unit.unfreeze()(*operands), frozen, rtol=1e-12, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", OPERATORS)
def test_unfrozen_weights_get_gradients_and_changes_show(name):
    unit = make_unit(name).unfreeze()
    operands = operands_for(unit)
    before = unit(*operands)
    before.sum().backward()
    assert (unit.W_hat.grad != 0).all()
    assert (unit.M_hat.grad != 0).all()
    unit.M_hat.data.fill_(0.5)
    after = unit(*operands)
    assert not torch.allclose(after, before)
    assert unit.read_out()[0].weights[0] == pytest.approx(unit.W[0].tolist())
    torch.testing.assert_close(unit.freeze()(*operands), after, rtol=1e-14, atol=0)
    assert not list(unit.parameters())


@pytest.mark.parametrize("name", ["sqrt", "untrained"])
def test_unfrozen_gradients_are_right(name):
    unit = make_unit(name).unfreeze()
    names, raws = zip(*unit.named_parameters(), strict=True)

    def call(*tensors):
        return torch.func.functional_call(unit, dict(zip(names, tensors, strict=False)), tensors[len(names) :])

    assert torch.autograd.gradcheck(call, (*raws, *(x.requires_grad_() for x in operands_for(unit))))


@pytest.mark.parametrize("m_hat", [None, 3.0])
@pytest.mark.parametrize("name", ["mul", "div", "sqrt", "cbrt"])
def test_zero_operands_give_no_nan_gradient(name, m_hat):
    unit = make_unit(name).unfreeze()
    if m_hat:
        unit.M_hat.data.fill_(m_hat)
    operands = (f64([0, 0, 2], True), f64([3, 0 if name == "mul" else 1, 1], True))[: unit.arity]
    unit(*operands).sum().backward()
    assert all(raw.grad.isfinite().all() for raw in unit.parameters())
    assert not any(x.grad.isnan().any() for x in operands)


def derivatives(fn, at, count):
    x = f64(at, True)
    found, y = [], fn(x)
    for _ in range(count):
        (y,) = torch.autograd.grad(y + 0 * x, x, create_graph=True)
        found.append(y.item())
    return found


@pytest.mark.parametrize("state", ["freeze", "unfreeze"])
def test_higher_derivatives_at_zero(state):
    library = getattr(load_library("exact"), state)()
    mul, sqrt = library["mul"], library["sqrt"]
    assert derivatives(lambda x: mul(mul(x, x), x), 0.0, 4) == [0, 0, 6, 0]
    assert derivatives(lambda x: sqrt(x, gain=5), 0.0, 2) == [0, 0]


@pytest.mark.parametrize("state", ["freeze", "unfreeze"])
def test_gain_multiplies_the_exponent(state):
    library = getattr(load_library("exact"), state)()
    x = f64([0.3, 7.0, -1.0])
    for name, gain, exponent in [("sqrt", 5, 2.5), ("sqrt", 5.2, 2.6), ("sqrt", -1, -0.5), ("cbrt", 5, 5 / 3)]:
        torch.testing.assert_close(library[name](x, gain=gain), x**exponent, rtol=1e-15, atol=0, equal_nan=True)
    assert library["sqrt"](x, gain=2).data_ptr() != x.data_ptr()


@pytest.mark.parametrize("name", ["add", "stacked"])
def test_gain_needs_an_exponent(name):
    with pytest.raises(symnet.SymnetError, match="gain"):
        make_unit(name)(f64(1), f64(2), gain=2)


@pytest.mark.parametrize(("dtype", "decades"), [(torch.float64, 307), (torch.float32, 37)])
def test_cube_roots_are_right_to_an_ulp(dtype, decades):
    x = torch.logspace(-decades, decades, 300, dtype=dtype)
    with mpmath.workdps(40):
        pairs = zip(x.tolist(), power(x, 1 / 3).tolist(), strict=True)
        assert max(abs(root / mpmath.cbrt(value) - 1) for value, root in pairs) <= torch.finfo(dtype).eps
    assert power(f64([0, 27, math.inf]), 1 / 3).tolist() == [0, 3, math.inf]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_sign_of_keeps_dtype_and_slope(dtype):
    x = torch.tensor(-0.0, dtype=dtype, requires_grad=True)
    sign = sign_of(x)
    assert (sign.item(), sign.dtype, sign.requires_grad) == (-1, dtype, False)
    assert sign_of(x.to("meta")).is_meta
    assert torch.func.vmap(sign_of)(torch.tensor([-3, 0], dtype=dtype)).tolist() == [-1, 1]


def test_sign_of_exports_without_copysign_which_onnx_lacks():
    class Sign(torch.nn.Module):
        def forward(self, x):
            return sign_of(x)

    x = f64([-math.inf, -2, -5e-324, -0.0, 0, 3, math.inf])
    exported = torch.export.export(Sign(), (x,))
    assert "copysign" not in str(exported.graph)
    torch.testing.assert_close(exported.module()(x), sign_of(x), rtol=0, atol=0)


def test_a_stacked_unit_calls_its_layers_and_reads_them_out():
    unit = make_unit("stacked")
    a, b = operands_for(unit)
    x = torch.stack([a, b], dim=-1)
    first, second = unit.read_out()
    weights, gate = f64(first.weights), torch.sigmoid(x @ f64(first.gate_weights).T)
    hidden = gate * (x @ weights.T) + (1 - gate) * torch.exp(torch.log(x + first.eps) @ weights.T)
    torch.testing.assert_close(unit(a, b), hidden @ f64(second.weights[0]), rtol=1e-13, atol=0)
    assert (first.gate, second.gate, second.gate_weights) == (None, None, None)
    with pytest.raises(symnet.SymnetError, match="one output"):
        StackedUnit([GNAC(2, 3)])


def test_a_weight_reads_out_as_a_fraction_only_when_it_has_converged():
    unit = make_unit("sqrt")
    assert unit.read_out()[0].weights == ((Fraction(1, 2),),)
    unit.load_state_dict(raw_weights([0.5 + 1e-13], 0))
    assert isinstance(unit.read_out()[0].weights[0][0], float)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_operands_broadcast_and_set_the_dtype(unit, dtype):
    for shapes in [((), ()), ((2, 1), (3,)), ((0,), ())]:
        operands = [torch.full(shape, 2, dtype=dtype) for shape in shapes[: unit.arity]]
        result = unit(*operands)
        assert (result.dtype, result.shape) == (dtype, torch.broadcast_shapes(*shapes[: unit.arity]))


def test_casts_and_autocast_change_nothing(unit):
    operands = operands_for(unit, torch.float32)
    before, expected = copy.deepcopy(unit.state_dict()), unit(*operands)
    torch.nn.Sequential(unit).half().float().to(torch.bfloat16)
    torch.testing.assert_close(unit.state_dict(), before, rtol=0, atol=0)
    with torch.autocast("cpu"):
        assert torch.equal(unit(*operands), expected)
    unit.load_state_dict({name: raw.float() for name, raw in before.items()}, assign=True)
    assert {raw.dtype for raw in unit.state_dict().values()} == {torch.float64}


def test_copies_are_independent(unit):
    operands = operands_for(unit)
    expected, stream = unit(*operands), io.BytesIO()
    torch.save(unit, stream)
    stream.seek(0)
    copies = [copy.deepcopy(unit), pickle.loads(pickle.dumps(unit)), torch.load(stream, weights_only=False)]
    unit.load_state_dict({name: raw / 100 for name, raw in unit.state_dict().items()})
    assert not torch.equal(unit(*operands), expected)
    for other in copies:
        assert torch.equal(other(*operands), expected)


def test_meta_device_and_back(unit):
    operands = operands_for(unit)
    expected, weights, readout = unit(*operands), copy.deepcopy(unit.state_dict()), unit.read_out()
    unit.to("meta").load_state_dict(unit.state_dict())
    assert unit(*(x.to("meta") for x in operands)).is_meta
    assert unit.read_out() == readout
    unit.to_empty(device="cpu").load_state_dict(weights)
    assert torch.equal(unit(*operands), expected)


def test_function_transforms(unit):
    operands = operands_for(unit)
    torch.testing.assert_close(torch.func.vmap(unit)(*operands), unit(*operands))
    torch.testing.assert_close(torch.func.jacfwd(unit)(*operands), torch.func.jacrev(unit)(*operands))


@pytest.mark.parametrize(
    ("name", "state"), [("cbrt", "freeze"), ("untrained", "freeze"), ("div", "unfreeze"), ("stacked", "freeze")]
)
def test_tracers_take_a_unit_whole(name, state):
    unit = getattr(make_unit(name), state)()
    operands = operands_for(unit)
    torch.compiler.reset()
    compiled = torch.compile(lambda *operands: unit(*operands), fullgraph=True, backend="eager")
    assert torch.equal(compiled(*operands), unit(*operands))
    assert torch.equal(torch.export.export(unit, operands).module()(*operands), unit(*operands))
    unit.load_state_dict({name: raw / 100 for name, raw in unit.state_dict().items()})
    assert torch.equal(compiled(*operands), unit(*operands))
