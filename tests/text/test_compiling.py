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
