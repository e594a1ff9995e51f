"""Two workloads from robotics, each as a matrix and its inputs."""

import sympy as sp

Workload = tuple[sp.Matrix, tuple[sp.Symbol, ...]]


def arm_jacobian(joints: int) -> Workload:
    """The geometric Jacobian of a serial arm whose joint axes twist by ±90° in turn."""
    angles = sp.symbols(f"q:{joints}", real=True)
    frames = [sp.eye(4)]
    for n, angle in enumerate(angles):
        cos, sin, twist, offset, length = sp.cos(angle), sp.sin(angle), (-1) ** n, 0.3 + 0.02 * n, 0.08
        step = [
            [cos, 0, sin * twist, length * cos],
            [sin, 0, -cos * twist, length * sin],
            [0, twist, 0, offset],
            [0, 0, 0, 1],
        ]
        frames.append(frames[-1] * sp.Matrix(step))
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
