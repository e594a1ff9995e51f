import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import symnet

ATOMS = ["x", "y", "e", "pi", "True", "θ", "0", "1", "2", "3", "999", "0.5", "1e308", "1e-320"]
SIGNS = [*"+-*/^<&|", "=="]
UNARY = ["sin", "sqrt", "exp", "abs", "gamma", "floor"]
BINARY = ["log", "Max", "Mod", "Piecewise", "f"]
PIECES = [*ATOMS, *SIGNS, *"!²⁻√~()[],", *(f"{name}(" for name in UNARY + BINARY)]
FORMS = [
    *("-{0}", "√{0}", "~{0}", "{0}!", "({0})", "[{0}]", "({0},{1})"),
    *("Piecewise(({0},{1}))", "Piecewise(({0},{1}),(0,True))"),
    *("{0}" + sign + "{1}" for sign in SIGNS),
    *(name + "({0})" for name in UNARY),
    *(name + "({0},{1})" for name in BINARY),
]
well_bracketed = st.recursive(
    st.sampled_from(ATOMS),
    lambda inner: st.builds(str.format, st.sampled_from(FORMS), inner, inner),
    max_leaves=6,
)


@settings(max_examples=500)
@given(st.text(max_size=20) | st.lists(st.sampled_from(PIECES), max_size=10).map("".join) | well_bracketed)
def test_any_string_gives_a_result_or_a_symnet_error(text):
    try:
        net = symnet.compile(text)
        result = net(*[0.75] * len(net.inputs))
    except symnet.SymnetError as error:
        assert str(error).partition("\n")[0]
    else:
        assert isinstance(result, torch.Tensor)


@pytest.mark.parametrize(
    "text", ["a+b+c", "a+(b+c)", "a-b-c+b", "a*b/c", "a/b*c", "a/b/c", "a/(b/c)", "-a*-b*c", "+".join("abc" * 30)]
)
def test_the_written_order_is_kept_to_the_last_bit(text):
    a, b, c = torch.randn(3, 200, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    values = {"a": a, "b": b, "c": c}
    assert torch.equal(symnet.compile(text, rewrite=False)(values), eval(text, {}, values))


def test_text_is_not_simplified():
    assert math.isnan(symnet.compile("x/x")(0.0))


def test_text_is_never_run(tmp_path):
    with pytest.raises(symnet.SymnetError):
        symnet.compile(f"open({str(tmp_path / 'made')!r}, 'w')")
    assert not list(tmp_path.iterdir())


def test_a_function_of_ones_own():
    assert symnet.compile("twice(x) + 1", functions={"twice": lambda x: 2 * x})(3.0) == 7


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sub(add(-0.999, X1), mul(sub(X1, X0), div(X0, X1)))", -0.999 + 4 - (4 + 3) * -3 / 4),
        ("max(neg(X0), inv(X1)) + sig(X0)", 3 + 1 / (1 + math.exp(3))),
        ("(square(x₀) * 2.5) - cube(x₁ + -0.5)", 22.5 - 3.5**3),
        ("plus(relu(x0), mult(cond(x1, x0), greater(x1, x0))) + cond(x0, x1)", -3),
        ("logical_or(x0, x1) + 2*logical_and(x0, x1) + 4*less(x0, x1) + 8*less_equal(x1, x0)", 5),
        ("sqrt_abs(x0*x1) + log_abs(x0) + pow_abs(x0, x1)", math.sqrt(12) + math.log(3) + 81),
    ],
)
def test_programs_printed_by_gplearn_and_pysr(text, expected):
    assert symnet.compile(text)(-3, 4).item() == pytest.approx(expected, rel=1e-14)


def test_a_printed_name_is_still_free_for_a_variable_or_a_function():
    assert symnet.compile("square(square) + div(1, 0)", functions={"div": torch.add})(3) == 10


@pytest.mark.parametrize("text", ["R + 1/(1j*w*I)", "R - 2.5e-1J*4/w/I", "R + 2j²/4/(w*I)*1j", "R + 1j^3/w/I"])
def test_an_imaginary_number_makes_the_domain_complex(text):
    net = symnet.compile(text)
    assert net.domain == "complex" and net(R=3, w=2, I=0.25).item() == pytest.approx(3 - 2j, rel=1e-15)


@pytest.mark.parametrize(("text", "message"), [("2j0", r"2\*j0"), ("2jx", r"2\*jx"), ("1e999j", "overflows")])
def test_what_only_starts_like_an_imaginary_number(text, message):
    with pytest.raises(symnet.SymnetError, match=message):
        symnet.compile(text)
