import functools
import itertools
import json
import math
import pickle
from fractions import Fraction

import numpy as np
import pytest
import sympy
import torch

import symnet
from symnet.errors import DamagedFileError
from symnet.trained_ops.trained_op import OpReadout, Radicand, SignRule, TrainedOp
from symnet.trained_ops.training.signs import learn_signs
from tests.units.test_unit import derivatives, f64

HALF = Fraction(1, 2)
FUNCTIONS = {
    "a - b + c": (lambda a, b, c: a - b + c, (1, -1, 1)),
    "40a - b/4": (lambda a, b: 40 * a - b / 4, (40, Fraction(-1, 4))),
    "a²b/c": (lambda a, b, c: a**2 * b / c, (2, 1, -1)),
    "sqrt(ab)": (lambda a, b: torch.sqrt(a * b), (HALF, HALF)),
    "-|a|b": (lambda a, b: -a.abs() * b, (1, 1)),
    "sqrt(-a) b^2.5": (lambda a, b: torch.sqrt(-a) * b**2.5, (HALF, Fraction(5, 2))),
    "a^π": (lambda a: a**math.pi, (pytest.approx(math.pi, rel=1e-15),)),
}
train = functools.partial(symnet.train_op, progress=False)


@functools.cache
def trained(name):
    fn, weights = FUNCTIONS[name]
    return train(fn, len(weights))


def samples(count, arity, dtype=torch.float64):
    return torch.randn(count, arity, dtype=dtype, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_finds_the_unit_and_extrapolates_with_every_sign(name):
    op, (fn, weights) = trained(name), FUNCTIONS[name]
    assert op.read_out().weights == weights
    assert not list(op.parameters())
    assert op.certificate["extrapolation_magnitudes"] == [1e-40, 1e40]
    assert max(op.certificate["held_out_error"], op.certificate["extrapolation_error"]) < 1e-12
    arguments = f64(list(itertools.product([-3e40, -0.7, 0.0, 1e-40, 2.0, 1e40], repeat=op.arity))).unbind(-1)
    torch.testing.assert_close(op(*arguments), fn(*arguments), rtol=1e-12, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_compiles_fuses_and_is_saved(name, tmp_path):
    op, (fn, _) = trained(name), FUNCTIONS[name]
    symbols, f = sympy.symbols(f"x:{op.arity}"), sympy.Function("f")
    net = symnet.compile(-f(*symbols), functions={f: op})
    symnet.save(net, tmp_path / "net")
    arguments = f64(list(itertools.product([-3e40, -0.7, 0.0, 2.0], repeat=op.arity))).unbind(-1)
    for module in (net, net.fuse("torch"), symnet.load(tmp_path / "net")):
        torch.testing.assert_close(module(*arguments), -fn(*arguments), rtol=1e-12, atol=0, equal_nan=True)


def test_the_read_out_holds_the_signs():
    assert trained("sqrt(ab)").read_out() == OpReadout(True, (HALF, HALF), (False, False), 1, (Radicand((0, 1)),))
    assert trained("-|a|b").read_out() == OpReadout(True, (1, 1), (False, True), -1)


def test_derivatives_at_zero_and_at_negatives():
    op = trained("a²b/c")
    assert derivatives(lambda x: op(x, x, f64(-2.0)), 0.0, 4) == [0, 0, -3, 0]
    assert derivatives(lambda x: op(f64(3.0), x, f64(2.0)), -0.0, 2) == [4.5, 0]
    assert derivatives(lambda x: trained("-|a|b")(x, f64(2.0)), 0.0, 1) == [0]
    assert torch.autograd.gradgradcheck(trained("sqrt(ab)"), (f64([-1.5, 2], True), f64([-3, 0.5], True)))


def test_results_come_from_the_weights():
    op = pickle.loads(pickle.dumps(trained("a²b/c")))
    op.load_state_dict({**op.state_dict(), "unit.W_hat": -op.unit.W_hat})
    assert op(2, 3, 24).item() == 2
    assert op.read_out().weights == (-2, -1, 1)
    op.unit.unfreeze()
    result = op(2, -3, 24)
    result.backward()
    assert result.item() == pytest.approx(-2, rel=1e-14)
    assert (op.unit.W_hat.grad != 0).all()


def test_it_goes_where_a_module_goes():
    op, a, b = trained("sqrt(ab)"), torch.tensor([-2.0, 1.0]), torch.tensor([-8.0, 9.0])
    expected = torch.tensor([4.0, 3.0])
    torch.compiler.reset()
    for call in (torch.compile(op, fullgraph=True, backend="eager"), torch.func.vmap(op), op.half()):
        torch.testing.assert_close(call(a, b), expected)
    assert op(a, f64(1.0)).dtype == torch.float32
    assert op(a.to("meta"), b.to("meta")).is_meta
    with pytest.raises(symnet.SymnetError, match="takes 2 arguments"):
        op(a)
    with pytest.raises(symnet.SymnetError, match="real arguments"):
        op(a * 1j, b)


@pytest.mark.parametrize("name", ["40a - b/4", "sqrt(-a) b^2.5"])
def test_it_is_rebuilt_from_its_description(name):
    op = trained(name)
    description = json.loads(json.dumps(op.describe()))
    again = TrainedOp.rebuild(description, op.state_dict())
    assert (again.read_out(), again.certificate) == (op.read_out(), op.certificate)
    for key, junk in [
        *((key, None) for key in description),
        ("odd", [True]),
        ("radicands", [{"arguments": [2], "sign": 1}]),
    ]:
        with pytest.raises(DamagedFileError):
            TrainedOp.rebuild({**description, key: junk}, op.state_dict())


def test_float32_samples_with_gaps_give_exact_exponents():
    inputs = samples(60, 3, torch.float32).numpy()
    targets = inputs[:, 0] ** 3 / inputs[:, 2]
    inputs[3, 0], targets[3], targets[4] = 0, 0, np.nan
    op = train((inputs, targets), 3)
    assert op.read_out().weights == (3, 0, -1)
    assert op(-(2.0**100), 5.0, 2.0).item() == -(2.0**299)


def test_noisy_samples_need_a_tolerance():
    a, b, noise = samples(200, 3).unbind(-1)
    data = torch.stack([a, b], dim=1), a * b * (1 + 1e-3 * noise)
    with pytest.raises(symnet.SymnetError, match="raise tolerance"):
        train(data, 2)
    assert train(data, 2, tolerance=1e-2).read_out().weights == (1, 1)


def test_a_scalar_callable_is_sampled_on_its_own_ranges():
    op = train(lambda a, b: math.sqrt(a) / b, 2, ranges=[(1.1, 1.2), (1e20, 1e21)], seed=3)
    (low, high), _ = op.certificate["training_ranges"]
    assert 1.1 <= low < high <= 1.2
    assert op(9.0, -2.0).item() == -1.5
    assert op(-9.0, 2.0).isnan()


def test_a_callable_is_asked_for_signs_that_its_ranges_leave_out():
    op = train(lambda a, b, c: torch.sqrt(a * b) * c.abs(), 3, ranges=(1, 2))
    assert op(-4.0, -9.0, -2.0).item() == 12
    assert op(-4.0, 9.0, 2.0).isnan()

    def positive_only(a):
        assert (a > 0).all()
        return 1 / a

    assert train(positive_only, 1, ranges=(1, 2))(-4.0).item() == -0.25


def test_unseen_signs_take_the_usual_parity():
    inputs = -samples(20, 3).abs()
    assert learn_signs(inputs, -torch.ones(20), (1, 2, -2)) == SignRule((True, False, False))
    assert learn_signs(inputs, torch.ones(20), (1, 2, -2)) == SignRule((True, False, False), -1)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (torch.sin, r"reached a relative error of \d"),
        (lambda a: 2 * a * a, "no constant factor"),
        (lambda a: a.clamp(max=20), "outside it reached a relative error of 1"),
    ],
)
def test_what_no_unit_can_represent_is_refused(fn, message):
    with pytest.raises(symnet.SymnetError, match=message):
        train(fn, 1)


@pytest.mark.parametrize(
    ("fn", "arity", "options", "message"),
    [
        (torch.mul, 0, {}, "arity must be from 1"),
        (torch.mul, "2", {}, "arity must be the number"),
        (lambda a: a, 2, {}, "cannot be called with 2"),
        (torch.mul, 2, {"ranges": (3, 1)}, "low < high"),
        (torch.mul, 2, {"ranges": [(0, 1)] * 3}, "or 2 of them"),
        (torch.mul, 2, {"ranges": "wide"}, "ranges must be an array"),
        (torch.mul, 2, {"seed": 0.5}, "seed must be an integer"),
        (torch.mul, 2, {"tolerance": 2}, "tolerance must be"),
        (torch.sqrt, 1, {"ranges": (-2, -1)}, "only 0 examples are finite"),
        (lambda a: a[:3], 1, {}, "one number for each example"),
        (lambda a: None, 1, {}, "must be an array of numbers"),
        ("a*b", 2, {}, "callable, or a pair"),
        ((torch.ones(9, 3), torch.ones(9)), 2, {}, r"X must have shape \(n, 2\)"),
        ((torch.ones(9, 2), torch.ones(9)), 2, {"ranges": (0, 1)}, "leave it out"),
        ((samples(20, 1).expand(20, 2), 2 * samples(20, 1)), 2, {}, "do not determine"),
    ],
)
def test_bad_arguments(fn, arity, options, message):
    with pytest.raises(symnet.SymnetError, match=message):
        train(fn, arity, **options)
