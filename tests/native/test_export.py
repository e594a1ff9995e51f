"""`symnet.to_c` and `symnet export`: the source builds with every warning an error, and agrees with the module."""

import itertools

import numpy as np
import pytest
import sympy as sp
import torch
from torch.utils._pytree import tree_leaves

import symnet
from benchmarks.exported_c import built
from symnet.cli.main import main
from tests.native.agreement import random
from tests.native.test_kernels import BRANCHES, FUNCTIONS, ORDINARY, POWERS, SPECIAL

x, y, z, k = sp.symbols("x y z k")
i, j, n = sp.symbols("i j n", integer=True)


def flat(tensors, rows):
    return torch.cat([(torch.view_as_real(t) if t.is_complex() else t).reshape(rows, -1) for t in tensors], 1)


def assert_exported(net, *inputs, tolerance=1e-12):
    rows, dtype = len(inputs[0]), inputs[0].real.dtype
    expected = flat(tree_leaves(net(*inputs)), rows).detach()
    found = built(symnet.to_c(net, dtype=dtype))(flat(inputs, rows).numpy(), expected.shape[1])
    torch.testing.assert_close(torch.from_numpy(found), expected, rtol=tolerance, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize("dtype, tolerance", [(torch.float64, 1e-13), (torch.float32, 1e-5)])
def test_every_operator(dtype, tolerance):
    nested = [
        x - (y - x * y),
        x / (y * (x + 1)) / (x / y + 2),
        -sp.sign(x) / (2 + sp.sign(y)),
        sp.Max(x + y, x * y, -1),
    ]
    net = symnet.compile([*FUNCTIONS, *POWERS, x**y, *BRANCHES, *nested], [x, y], rewrite=False).fuse("native")
    points = torch.tensor(list(itertools.product(ORDINARY + SPECIAL, repeat=2)), dtype=dtype)
    assert_exported(net, *points.T, tolerance=tolerance)


def test_the_order_of_inputs_and_outputs_is_in_the_comment():
    a = sp.MatrixSymbol("A", 2, 2)
    net = symnet.compile({"m": a.inv() * y, "s": (x * k, 3)}, [[y, z], a, x], parameters={k: -2.5})
    assert_exported(net, random(4, 2), random(4, 2, 2), random(4))
    lines = [line.split(maxsplit=2)[1:] for line in symnet.to_c(net).splitlines() if line.startswith(" * ")]
    labels = dict(line for line in lines if len(line) == 2)
    assert [labels[f"in[{place}]"] for place in (0, 1, 3, 6)] == ["y", "z", "A[0, 1]", "x"]
    assert [labels[f"out[{place}]"] for place in (2, 5)] == ["result['m'][1, 0]", "result['s'][1]"]


def test_the_zeros_of_a_large_result_take_one_line():
    u = sp.symbols("u:30")
    net = symnet.compile({"ring": [u[n - 1] * u[n] for n in range(30)], "one": u[3] ** 2}, [u]).jacobian()
    assert_exported(net, random(3, 30))
    source = symnet.to_c(net)
    assert "out[0] to out[899]: result['ring'], of shape (30, 30)" in source and "out[903] result['one'][3]" in source
    assert source.count("\n") < 250


def test_trained_numbers_complex_values_and_derivatives():
    tuned = symnet.compile(k * x**2 - y, parameters={k: 2.0}, trainable="units")
    with torch.no_grad():
        for parameter in tuned.parameters():
            parameter += 0.03
    for net in (tuned, symnet.compile(x * y + x, ops="paper"), symnet.compile(x / y).unfreeze(), tuned.hessian()):
        assert_exported(net, random(5).abs(), random(5, seed=1), tolerance=1e-9)
    real = sp.Symbol("r", real=True)
    net = symnet.compile(k * sp.exp(sp.I * real) / sp.sqrt(z), [real, z], parameters={k: 1 - 2j})
    assert_exported(net, random(5), random(5, dtype=torch.complex128))


def test_loops_and_tables():
    w, v = sp.IndexedBase("w"), sp.IndexedBase("v", shape=(4,))
    terms = [sp.Sum(w[i] * x**i, (i, 0, n)), sp.Sum(sp.Product(k + x * j, (j, 0, i)), (i, 0, n)), w[n] * v[n]]
    net = symnet.compile(terms, [x, n, v], parameters={w: random(4), k: 2.0})
    inputs = random(6), torch.arange(6.0).double() % 4, random(6, 4)
    assert_exported(net, *inputs, tolerance=1e-9)
    assert_exported(net, *(tensor.float() for tensor in inputs), tolerance=1e-4)
    assert np.isnan(built(symnet.to_c(net))(np.array([[1.0, 4, 0, 0, 0, 0]]), 3)[0, 2])


def test_names_stay_text():
    names = ["*/ int x; /*", "a\n#error", "??/", "x\\", "θ", "theta", "sin", "double", "in", "漢", "字", "t1", "NAN"]
    symbols = [sp.Symbol(name) for name in names]
    expr = {names[0]: sum(sp.sin(symbol) * number for number, symbol in enumerate(symbols, 1))}
    net = symnet.compile(expr, symbols[2:], parameters={symbols[0]: 1.0, symbols[1]: 2.0})
    assert_exported(net, *random(len(names) - 2, 3))
    assert_exported(symnet.compile(symbols[0] * symbols[3], symbols[:4]), *random(4, 3))


@pytest.mark.parametrize(
    "text, point, options, expected",
    [
        ("6.6e-34^2/(9.1e-31*x^2)", 1e-9, {"dtype": "float32"}, 4.786813e-19),
        ("1e-50/x", 1e-20, {"dtype": "float32"}, 1e-30),
        ("150^x*exp(-150)/140^x*x^(x/2)/140^(x/2)", 145, {"full_range": True}, 2.02019e-60),
        ("exp(x)/(2*exp(x) + sin(x))", 800, {"full_range": True, "dtype": "float32"}, 0.5),
    ],
)
def test_parts_beyond_the_range(text, point, options, expected):
    function = built(symnet.to_c(symnet.compile(text), **options))
    assert function(np.array([[point]], options.get("dtype", float)), 1)[0, 0] == pytest.approx(expected, 1e-3, 0)


def test_constants_that_a_float_cannot_hold_and_unused_inputs():
    source = symnet.to_c(symnet.compile([1e300, 1e-300, -sp.oo, sp.nan, 0.1], [x], rewrite=False), dtype=np.float32)
    assert "double" not in source
    found = built(source)(np.zeros((1, 1), np.float32), 5)[0]
    np.testing.assert_array_equal(found, np.array([np.inf, 0, -np.inf, np.nan, 0.1], np.float32))


@pytest.mark.parametrize(
    "net, options, message",
    [
        (lambda: symnet.compile(sp.elliptic_k(x)), {}, "elliptic_k"),
        (lambda: symnet.compile("relu(x)", functions={"relu": torch.relu}), {}, "relu"),
        (lambda: symnet.compile(sp.IndexedBase("w")[i]), {}, "'w' is a table of unknown length"),
        (lambda: x, {}, "compiled formula"),
        (lambda: symnet.compile(x), {"dtype": "half"}, "float32"),
        *((lambda: symnet.compile(x), {"name": name}, "cannot name") for name in ("a b", "int", "sinf", "f\n", "", 3)),
        *((lambda: symnet.compile(x), {"name": name}, "cannot name") for name in ("FP_NAN", "isless", "free")),
    ],
)
def test_what_c_cannot_express_is_named(net, options, message):
    with pytest.raises(symnet.SymnetError, match=message):
        symnet.to_c(net(), **options)


def test_the_command(tmp_path, capsys):
    path = tmp_path / "decay.c"
    assert main(["export", "decay = a*exp(-k*t)", "k=0.5", "--inputs", "t,a", "--out", str(path)]) == 0
    assert built(path.read_text(), "decay")(np.array([[2.0, 3]]), 1)[0] == pytest.approx([3 / np.e])
    symnet.save(symnet.compile(k * x**2, parameters={k: 1.0}), tmp_path / "saved")
    capsys.readouterr()
    assert main(["export", str(tmp_path / "saved"), "k=3", "--saved", "--jacobian", "--float"]) == 0
    assert built(capsys.readouterr().out)(np.array([[2]], np.float32), 1) == 12
    assert main(["export", "elliptic_k(x)"]) == 2 and "elliptic_k" in capsys.readouterr().err
