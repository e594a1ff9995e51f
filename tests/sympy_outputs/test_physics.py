import math

import pytest
import sympy as sp
import torch
from sympy.physics import control, hydrogen, mechanics, optics, qho_1d, sho, units
from sympy.physics.quantum.cg import CG
from sympy.physics.quantum.spin import Rotation
from sympy.vector import CoordSys3D, gradient

import symnet
from tests.sympy_outputs.comparing import assert_agrees

x, y = sp.symbols("x y", positive=True)
s = sp.Symbol("s")


@pytest.fixture(scope="module")
def spring_pendulum():
    r, angle = mechanics.dynamicsymbols("r angle")
    lagrangian = (r.diff() ** 2 + r**2 * angle.diff() ** 2) / 2 + 10 * r * sp.cos(angle) - 4 * (r - 1) ** 2
    method = mechanics.LagrangesMethod(lagrangian, [r, angle])
    method.form_lagranges_equations()
    return method, [r, angle, r.diff(), angle.diff()]


@pytest.mark.parametrize("declare", [list, sp.Matrix, lambda state: list(map(str, state))], ids=range(3))
def test_lagranges_equations_as_they_are(spring_pendulum, declare, tmp_path):
    method, state = spring_pendulum
    net = symnet.compile({"M": method.mass_matrix, "F": method.forcing, "rhs": method.rhs()}, declare(state))
    symnet.save(net, tmp_path / "net")
    loaded = symnet.load(tmp_path / "net")
    assert loaded.inputs == net.inputs == tuple(state) and loaded.to_sympy()["M"] == method.mass_matrix
    result = loaded(2, 0.5, 3, -1)
    accelerations = [2 + 10 * math.cos(0.5) - 8, 3 - 5 * math.sin(0.5)]
    assert torch.linalg.solve(result["M"], result["F"]).flatten().tolist() == pytest.approx(accelerations, rel=1e-14)
    assert result["rhs"].flatten().tolist() == pytest.approx([3, -1, *accelerations], rel=1e-14)


@pytest.mark.parametrize(
    "expr",
    [
        hydrogen.Psi_nlm(3, 2, -1, x, y, x / 2),
        sho.R_nl(2, 1, y, x),
        qho_1d.psi_n(3, x * sp.Rational(1, 10**17), y, 1) * sp.Rational(1, 10**8),
        CG(1, 0, 1, 0, 2, 0) * x,
        Rotation.d(1, 1, 0, x),
        optics.FreeSpace(x) * optics.ThinLens(y),
        [sp.SingularityFunction(x, y, order) for order in (-2, -1, 0, 1, 3)],
    ],
    ids=range(7),
)
def test_closed_forms(expr, tmp_path):
    symnet.save(assert_agrees(expr, [x, y], [(0.75, 1.5), (2.25, 0.5)]), tmp_path / "net")


def test_a_control_loop_has_its_frequency_response():
    plant, one = control.TransferFunction(x, s**2 + s, s), control.TransferFunction(1, 1, s)
    loop = symnet.compile(control.Feedback(plant, one), [s, x], domain="complex")
    assert loop(2j, 3).item() == pytest.approx(3 / (-4 + 2j + 3), rel=1e-15)
    both = control.TransferFunctionMatrix([[control.Series(plant, plant), one]])
    assert symnet.compile(both)(1, 3).tolist() == [[2.25, 1]]


def test_coordinates_are_inputs(tmp_path):
    frame = CoordSys3D("C")
    field = gradient(frame.x**2 * frame.y)
    symnet.save(symnet.compile(field.to_matrix(frame)), tmp_path / "net")
    assert symnet.load(tmp_path / "net")({frame.x: 3, "C.y": 2}).tolist() == [[12], [9], [0]]
    assert symnet.compile(sp.Derivative(frame.x**2, frame.x))(3).item() == 6
    for vector in (field, x * mechanics.ReferenceFrame("N").x):
        with pytest.raises(symnet.SymnetError, match="to_matrix"):
            symnet.compile(vector)


def test_every_unit_is_what_sympy_converts_it_to():
    base = [units.kg, units.m, units.s, units.A, units.K, units.mol, units.cd]
    # SymPy gives the mil no value.
    every = sorted({unit for unit in vars(units).values() if isinstance(unit, units.Quantity)} - {units.mil}, key=str)
    for unit, value in zip(every, symnet.compile(every)().tolist(), strict=True):
        converted = units.convert_to(unit, base).subs(dict.fromkeys(base, 1))
        assert value == pytest.approx(float(converted if converted.is_number else unit.scale_factor), rel=1e-15, abs=0)
    assert symnet.compile(sp.sin(x * units.degree))(30).item() == pytest.approx(0.5, rel=1e-15)
    with pytest.raises(symnet.SymnetError, match="no SI value"):
        symnet.compile(units.mil)
