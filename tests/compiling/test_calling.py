import math
from fractions import Fraction

import numpy as np
import pytest
import sympy as sp
import torch

import symnet
from tests.backends import assert_same, doubles, on_all_backends, using

x, y, k = sp.symbols("x y k")


@on_all_backends
def test_by_position_name_and_dict(backend):
    net = using(backend, symnet.compile(x - 2 * y))
    a, b = doubles(5), doubles(1)
    for result in (net(a, b), net(y=b, x=a), net(a, y=b), net({x: a, "y": b}), net({x: a}, y=b)):
        assert result.tolist() == [3]


def test_default_inputs_are_in_natural_order():
    assert [str(s) for s in symnet.compile("x10 + x2 + x1*k + b", parameters={"k": 1}).inputs] == [
        "b",
        "x1",
        "x2",
        "x10",
    ]


@on_all_backends
def test_declared_inputs(backend):
    p = sp.Symbol("p", positive=True)
    net = using(backend, symnet.compile(x - p, ["p", k, [y, x]]))
    assert net.inputs == (p, k, (y, x))
    assert net(doubles(1), torch.zeros(3, 1), doubles([0, 5], [0, 7])).tolist() == [[4, 6]] * 3
    assert symnet.compile(x - y, [sp.Matrix([x, y])])([5, 1]).item() == 4
    assert symnet.compile(sp.Lambda((y, x), x - y))(1, 5).item() == 4


@on_all_backends
def test_results_have_the_batch_shape(backend):
    matrix = sp.Matrix([[x, 1], [0, x * y], [k, y]])
    expr = {"s": 2, y: [x, 1], "m": matrix, "a": sp.Array([[[x]]]), "ragged": [x, [x, y]], "none": [], "t": x > y}
    result = using(backend, symnet.compile(expr, parameters={k: 7}))(torch.ones(4, 1), torch.full((5,), 3.0))
    shapes = {key: tuple(value.shape) for key, value in result.items() if key != "ragged"}
    assert shapes == {
        "s": (4, 5),
        y: (4, 5, 2),
        "m": (4, 5, 3, 2),
        "a": (4, 5, 1, 1, 1),
        "none": (4, 5, 0),
        "t": (4, 5),
    }
    assert [tuple(part.shape) for part in result["ragged"]] == [(4, 5), (4, 5, 2)]
    assert result["m"][3, 4].tolist() == [[1, 1], [0, 3], [7, 3]]
    assert result["t"].dtype == result["s"].dtype == torch.float32


@on_all_backends
@pytest.mark.parametrize(
    ("a", "b", "dtype"),
    [
        (2, 3.0, torch.float64),
        ([2], (3,), torch.float64),
        (Fraction(2), sp.Integer(3), torch.float64),
        (torch.tensor([2]), torch.tensor([3], dtype=torch.uint8), torch.float64),
        (torch.tensor([2.0]), 3, torch.float32),
        (torch.tensor([2.0]), [3.0], torch.float32),
        (torch.tensor([2.0]), torch.tensor(3.0, dtype=torch.float64), torch.float32),
        (torch.tensor([2.0]), doubles(3), torch.float64),
        (np.float32([2]), torch.tensor([3]), torch.float32),
        (np.broadcast_to(2.0, (1,)), np.array([3.0], dtype=">f8")[::-1], torch.float64),
        (torch.tensor([2.0]).half(), torch.tensor([3.0]).bfloat16(), torch.float32),
        ([torch.tensor(2.0)], 3, torch.float32),
    ],
)
def test_dtype_follows_the_floating_tensors(backend, a, b, dtype):
    result = using(backend, symnet.compile(k * x * y, parameters={k: 0.5}))(a, b)
    assert (result.item(), result.dtype) == (3, dtype)


def test_a_constant_too_large_for_float32_is_infinite_there():
    net = symnet.compile(sp.Piecewise((1e300, x > 0), (x, True)))
    assert net(torch.tensor([1.0, -1.0])).tolist() == [math.inf, -1]


@on_all_backends
def test_any_name_works(backend):
    names = [
        "lambda",
        r"\alpha_{1}",
        "a.b",
        "a%2Eb",
        'it\'s\n"x"',
        "self",
        "keys",
        "training",
        "",
        "速度",
        "');raise #",
    ]
    symbols = [sp.Symbol(name) for name in names]
    expr = sum((n + 1) * symbol for n, symbol in enumerate(symbols))
    assert using(backend, symnet.compile(expr))(dict.fromkeys(names, 1)).item() == 66
    net = using(backend, symnet.compile(expr * x, parameters=dict.fromkeys(symbols, 1)))
    net.params["a.b"] = 2
    net.load_state_dict(net.state_dict())
    assert list(net.params) == names and net(doubles(1)).item() == 69
    assert len(list(net.parameters())) == len(names)


def test_two_dummies_of_one_name():
    a, b = sp.Dummy("d"), sp.Dummy("d")
    net = symnet.compile(a - b)
    assert net.inputs == (a, b) and net({b: 1, a: 5}).item() == 4
    with pytest.raises(symnet.SymnetError, match="does not settle"):
        net(d=1)
    net = symnet.compile(a - b, parameters={a: 5, b: 1})
    assert net().item() == 4 and len(net.params) == 2


@on_all_backends
def test_parameters_are_live_and_shared(backend):
    start = doubles(1.5)[0]
    net = symnet.compile(k * x**2, parameters={"k": start})
    running = using(backend, net)
    running(doubles(2, 3)).sum().backward()
    torch.optim.SGD(net.parameters(), lr=1).step()
    assert net.params[k].item() == 1.5 - 13 and start.item() == 1.5
    assert_same(running(doubles(2)), [-46])
    assert net.to_sympy() == -11.5 * x**2 and net.to_sympy(substitute=False) == k * x**2


@on_all_backends
@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda net: net(1), TypeError, "missing input y"),
        (lambda net: net(1, 2, 3), TypeError, "3 inputs were given"),
        (lambda net: net(1, 2, z=3), TypeError, "unknown input 'z'.*x, y"),
        (lambda net: net(1, 2, x=3), TypeError, "'x' was given twice"),
        (lambda net: net({x: 1, "x": 1, y: 1}), TypeError, "twice"),
        (lambda net: net(1, 2, k=3), TypeError, r"net.params\['k'\]"),
        (lambda net: net(torch.ones(2), torch.ones(3)), ValueError, r"do not broadcast: x \(2,\), y \(3,\)"),
        (lambda net: net("1", 2), TypeError, "'x' is a str"),
        (lambda net: net(None, 2), TypeError, "'x' is a NoneType"),
        (lambda net: net([[1], [1, 2]], 2), TypeError, "'x' cannot be read"),
        (lambda net: net(y, 2), TypeError, "'x' cannot be read"),
        (lambda net: net(torch.ones(1) * 1j, 2), TypeError, 'domain="complex"'),
        (lambda net: net(torch.ones(1), torch.ones(1, device="meta")), ValueError, "one device"),
        (lambda net: net.params["q"], KeyError, "names are: k"),
        (lambda net: net.fuse("fast"), ValueError, "'native'"),
    ],
)
def test_a_bad_call_names_its_cause(backend, call, kind, message):
    with pytest.raises(symnet.SymnetError, match=message) as raised:
        call(using(backend, symnet.compile(k * x + y, parameters={k: 1})))
    assert isinstance(raised.value, kind)


@pytest.mark.parametrize(
    ("expr", "options", "message"),
    [
        (sp.Function("f")(x), {}, r"f is not supported.*functions=.*inputs"),
        (sp.mathieuc(x, y, k), {}, "mathieuc is not supported.*functions="),
        (sp.Integral(sp.sin(x), x), {}, r"Integral.*\.doit\(\)"),
        (sp.sin(x).series(x, 0, 4), {}, r"\.removeO\(\)"),
        (sp.Product(1 + x**k, (k, 0, sp.oo)), {}, r"\.doit\(\)"),
        (object(), {}, "cannot compile a object"),
        ("sin((x, y))", {}, "list"),
        (x + y, {"inputs": [x]}, "needs y"),
        (x + y, {"inputs": [x, y, "x"]}, "'x' is listed twice"),
        (x + y, {"inputs": {x, y}}, "set"),
        (x + y, {"inputs": [x, 3]}, "cannot be an input"),
        (x + y, {"inputs": [[x, [y]]]}, "ragged"),
        (x + y, {"inputs": [x, y], "parameters": {y: 1}}, "both"),
        (x + y, {"parameters": {"q": 1}}, "'q' is not in the formula"),
        (x + y, {"parameters": [y]}, "dict"),
        (x + y, {"parameters": {y: "one"}}, "not numbers"),
        (x + sp.Symbol("x", real=True), {"inputs": ["x"]}, "2 different symbols"),
        (x, {"trainable": "all"}, '"floats"'),
        (x, {"trainable": [x]}, "parameters"),
        (x, {"domain": "imaginary"}, '"complex"'),
        (sp.I * x, {"domain": "real"}, 'domain="complex"'),
        (x, {"ops": "no-such-library"}, "symnet train"),
        (x, {"functions": {"f": 3}}, "callable"),
        (x * y, {"ops": "paper", "trainable": "units"}, 'ops="exact"'),
    ],
)
def test_a_bad_formula_or_option_names_its_remedy(expr, options, message):
    with pytest.raises(symnet.SymnetError, match=message):
        symnet.compile(expr, **options)


def test_printing():
    text = repr(symnet.compile(k * sp.sin(x), parameters={k: 1.5}))
    assert "k*sin(x)" in text and "k = 1.5" in text and "1 plain torch" in text and len(text.splitlines()) < 10


def test_printing_a_formula_with_a_long_number():
    assert "formula: 3 nodes" in repr(symnet.compile("x*10^9000"))


@on_all_backends
def test_a_parameter_with_axes_broadcasts_with_the_batch(backend):
    net = using(backend, symnet.compile(k * x, parameters={k: [1, 2, 3]}))
    assert net(doubles([1], [2])).tolist() == [[1, 2, 3], [2, 4, 6]]
    with pytest.raises(symnet.SymnetError, match=r"'k' has shape \(3,\)"):
        net(doubles(1, 2))
