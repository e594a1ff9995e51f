"""Workloads from robotics and control."""

from collections.abc import Sequence
from typing import Any

import sympy as sp

Workload = tuple[sp.Matrix, tuple[sp.Symbol, ...]]


def _frames(angles: Sequence[Any], maths: Any) -> list[Any]:
    """The poses of the links of a serial arm whose joint axes twist by ±90° in turn. `maths` has `sin` and `cos`."""
    frames: list[Any] = [[[int(i == j) for j in range(4)] for i in range(4)]]
    for n, angle in enumerate(angles):
        cos, sin, twist, offset, length = maths.cos(angle), maths.sin(angle), (-1) ** n, 0.3 + 0.02 * n, 0.08
        step = [
            [cos, 0, sin * twist, length * cos],
            [sin, 0, -cos * twist, length * sin],
            [0, twist, 0, offset],
            [0, 0, 0, 1],
        ]
        frames.append([[sum(row[k] * step[k][j] for k in range(4)) for j in range(4)] for row in frames[-1]])
    return frames


def arm_pose(angles: Sequence[Any], maths: Any = sp) -> list[Any]:
    """The twelve entries of the rotation and the position of the arm's tip."""
    return [entry for row in _frames(angles, maths)[-1][:3] for entry in row]


def control_cost(torques: Sequence[Any], maths: Any = sp) -> Any:
    """The cost of swinging a damped pendulum up, by single shooting: an Euler step for each torque."""
    angle, rate, cost, step = 0.1, 0.0, 0.0, 0.1
    for torque in torques:
        rate = rate + step * (torque - 9.81 * maths.sin(angle) - 0.1 * rate)
        angle = angle + step * rate
        cost = cost + (angle - 3.14) ** 2 + 0.1 * rate**2 + 0.01 * torque**2
    return cost


def arm_jacobian(joints: int) -> Workload:
    """The arm's geometric Jacobian, written out."""
    angles = sp.symbols(f"q:{joints}", real=True)
    frames = [sp.Matrix(frame) for frame in _frames(angles, sp)]
    tip = frames[-1][:3, 3]
    columns = [sp.Matrix.vstack(frame[:3, 2].cross(tip - frame[:3, 3]), frame[:3, 2]) for frame in frames[:-1]]
    return sp.Matrix.hstack(*columns), angles


def pendulum_dynamics(links: int) -> Workload:
    """The mass matrix of a planar chain of point masses, with the forcing as a further column, by Lagrange's method."""
    angles, rates = sp.Matrix(sp.symbols(f"q:{links}", real=True)), sp.Matrix(sp.symbols(f"u:{links}", real=True))
    position, kinetic, potential = sp.zeros(2, 1), sp.S.Zero, sp.S.Zero
    for n, angle in enumerate(angles):
        position += (1 - 0.1 * n) * sp.Matrix([sp.sin(angle), -sp.cos(angle)])
        velocity, mass = position.jacobian(angles) * rates, 1 + 0.2 * n
        kinetic, potential = kinetic + mass * velocity.dot(velocity) / 2, potential + mass * 9.81 * position[1]
    momenta = sp.Matrix([kinetic]).jacobian(rates).T
    forcing = sp.Matrix([kinetic - potential]).jacobian(angles).T - momenta.jacobian(angles) * rates
    return sp.Matrix.hstack(momenta.jacobian(rates), forcing), (*angles, *rates)
