"""The judge of the discovery benchmark, on right and on wrong answers."""

import pytest

from benchmarks.discovery.judge import CLEAN, is_recovered
from benchmarks.discovery.laws import Law, Range

SATURATION = Law("saturation", "2.5*s/(0.8 + s)", {"s": Range(0.1, 10)})
KIDNEY = Law("kidney", "175*Cr**-1.154*age**-0.203", {"Cr": Range(0.5, 5), "age": Range(18, 90)})
# Over so narrow a range of g, a wrong exponent hardly changes the values.
PENDULUM = Law("pendulum", "2*pi*sqrt(L/g)", {"L": Range(0.1, 10), "g": Range(9.78, 9.82)})
SLOW_CLOCK = Law("slow clock", "t*(1 + 5.5e-18*v**2)", {"t": Range(1, 10), "v": Range(1e3, 3e4)})


@pytest.mark.parametrize(
    ("law", "text"),
    [
        (SATURATION, "2.503*s/(0.802 + s)"),
        (SATURATION, "1/(0.4 + 0.32/s)"),
        (KIDNEY, "174.6*Cr**-1.153*age**-0.2025"),
        (PENDULUM, "6.283*L**0.501/sqrt(g)"),
        (SLOW_CLOCK, SLOW_CLOCK.text),
    ],
)
def test_the_law_passes_in_any_form_with_numbers_that_are_nearly_right(law, text):
    assert is_recovered(law, law.parse(text))


@pytest.mark.parametrize(
    ("law", "text"),
    [
        pytest.param(SATURATION, "2.4*s/(0.9 + s)", id="wrong numbers"),
        pytest.param(SATURATION, "-2.5*s/(0.8 + s)", id="wrong sign"),
        pytest.param(SATURATION, "2.5*s/(0.8 + s) + 0.001", id="a spare term"),
        pytest.param(KIDNEY, "175*Cr**-1.154*age**-0.203*tanh(7.5*Cr)", id="a spare factor that saturates"),
        pytest.param(SATURATION, "2.4*s/(1 + s)", id="a wrong exact number"),
        pytest.param(SATURATION, "2.4*tanh(0.7*s)", id="another function"),
        pytest.param(SATURATION, "2.5*s/(0.8 + s + s**2/10**6)", id="a close approximation"),
        pytest.param(SATURATION, "2.5*s*(s + 1)*(s + 2)/((0.8 + s)*(s**2 + 3*s + 2))", id="too long"),
        pytest.param(SATURATION, "2.5*sqrt(s - 1)**2/(0.8 + s) + log(-s)", id="not real"),
        pytest.param(SLOW_CLOCK, "t*(1 + 5.5e-18*v**2 + 1e-15*v)", id="a spare term beside a tiny one"),
        pytest.param(SLOW_CLOCK, "t*(1 + 1e-13*v)", id="a wrong tiny term"),
        pytest.param(KIDNEY, "1.0*Cr**-0.5*age**-0.9", id="wrong exponents"),
        pytest.param(KIDNEY, "175.0*Cr**-0.203*age**-1.154", id="swapped exponents"),
        pytest.param(PENDULUM, "15.654*sqrt(L)*g**-0.9", id="a wrong exponent that the values hide"),
        pytest.param(PENDULUM, "2.007*sqrt(L)", id="a missing column"),
    ],
)
def test_a_wrong_answer_fails(law, text):
    assert not is_recovered(law, law.parse(text))


def test_clean_data_call_for_more_digits():
    assert is_recovered(SATURATION, SATURATION.parse("2.500001*s/(0.8 + s)"), CLEAN)
    assert not is_recovered(SATURATION, SATURATION.parse("2.503*s/(0.802 + s)"), CLEAN)
