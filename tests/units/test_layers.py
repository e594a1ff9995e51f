"""The layers against the paper's formulas, worked in mpmath from powers of the base."""

import mpmath
import pytest
import torch

import symnet
from symnet.nn import GNAC, GNALU, NAC, NALU

BASES = {NAC: mpmath.e, NALU: mpmath.e, GNAC: mpmath.phi, GNALU: mpmath.phi}
ROWS = [[1.5, -2.0, 0.25], [0.0, 3.0, -0.0], [-40.0, 1e-9, 7.0]]


@pytest.fixture(autouse=True)
def many_digits():
    with mpmath.workdps(80):
        yield


def sigmoid(z, base):
    return 1 / (1 + base ** -mpmath.mpf(z))


def weight(w_hat, m_hat, base):
    up, down = base ** mpmath.mpf(w_hat), base ** -mpmath.mpf(w_hat)
    return (up - down) / (up + down) * sigmoid(m_hat, base)


def by_formula(layer, row):
    base, outputs = BASES[type(layer)], []
    for out in range(layer.out_features):
        weights = [
            weight(w, m, base) for w, m in zip(layer.W_hat[out].tolist(), layer.M_hat[out].tolist(), strict=True)
        ]
        result = mpmath.fdot(weights, row)
        if isinstance(layer, NALU):
            logit = mpmath.fdot(layer.G[out].tolist(), row) if layer.gate == "input" else layer.G[out].item()
            product = mpmath.fprod((abs(mpmath.mpf(x)) + layer.eps) ** w for x, w in zip(row, weights, strict=True))
            result = sigmoid(logit, base) * result + (1 - sigmoid(logit, base)) * product
        outputs.append(float(result))
    return outputs


def seeded(kind, *sizes, **options):
    return kind(*sizes, generator=torch.Generator().manual_seed(0), **options).double()


@pytest.mark.parametrize(
    ("kind", "options"),
    [(NAC, {}), (GNAC, {})]
    + [(kind, options) for kind in (NALU, GNALU) for options in ({}, {"gate": "constant"}, {"eps": 0.25})],
)
@pytest.mark.parametrize("spread", [1, 8])
def test_values_follow_the_formula(kind, options, spread):
    layer = seeded(kind, 3, 2, **options)
    layer.load_state_dict({name: spread * raw for name, raw in layer.state_dict().items()})
    expected = torch.tensor([by_formula(layer, row) for row in ROWS], dtype=torch.float64)
    torch.testing.assert_close(layer(torch.tensor(ROWS, dtype=torch.float64)), expected, rtol=1e-13, atol=0)


@pytest.mark.parametrize("kind", [NAC, GNAC])
@pytest.mark.parametrize(("w_hat", "m_hat"), [(0, 0), (1e-9, 1), (0.9, -2), (45, 90), (-45, 90), (-3, -90)])
def test_weights_have_their_true_gradient_even_when_saturated(kind, w_hat, m_hat):
    layer, base = seeded(kind, 1, 1), BASES[kind]
    layer.W_hat.data.fill_(w_hat)
    layer.M_hat.data.fill_(m_hat)
    layer.W.sum().backward()
    expected = [
        weight(w_hat, m_hat, base),
        mpmath.diff(lambda w: weight(w, m_hat, base), w_hat),
        mpmath.diff(lambda m: weight(w_hat, m, base), m_hat),
    ]
    found = [layer.W.item(), layer.W_hat.grad.item(), layer.M_hat.grad.item()]
    assert found == pytest.approx([float(value) for value in expected], rel=1e-13, abs=0)


@pytest.mark.parametrize("kind", BASES)
def test_first_and_second_derivatives(kind):
    layer = seeded(kind, 2, 2)
    names, raws = zip(*layer.named_parameters(), strict=True)

    def call(x, *raws):
        return torch.func.functional_call(layer, dict(zip(names, raws, strict=True)), (x,))

    x = torch.tensor([[0.7, -1.9]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(call, (x, *raws))
    assert torch.autograd.gradgradcheck(call, (x, *raws))


def test_a_product_that_overflows_behind_a_shut_gate_gives_no_nan():
    layer = NALU(2, 1)
    layer.load_state_dict({name: torch.full((1, 2), 50.0) for name in ("W_hat", "M_hat", "G")})
    result = layer(torch.tensor([1e30, 1e30]))
    result.backward()
    assert result.item() == pytest.approx(2e30)
    assert all(raw.grad.isfinite().all() for raw in layer.parameters())


def test_any_batch_shape_and_integer_inputs():
    layer = GNALU(2, 3)
    assert layer(torch.ones(4, 0, 2)).shape == (4, 0, 3)
    assert torch.equal(layer(torch.tensor([1, 2])), layer(torch.tensor([1.0, 2.0])))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: NALU(2, 1, gate="open"), "gate must be"),
        (lambda: NALU(2, 1, eps=-1), "eps must be"),
        (lambda: NAC(0, 1), "in_features must be at least 1"),
        (lambda: NAC(2, 1.5), "out_features must be an integer"),
        (lambda: GNAC(2, 1)(torch.ones(3)), r"shape \(\.\.\., 2\)"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(symnet.SymnetError, match=message):
        make()
