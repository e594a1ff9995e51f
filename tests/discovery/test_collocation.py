from dataclasses import replace

import numpy as np
import pytest

from symnet.regression.collocation import Linearised, Objective, Path, descend, solved
from symnet.regression.radau import DefectJacobian, Mesh

TIMES = np.linspace(0, 10, 41)


class Spring:
    """x' = v and v' = -k·x from (1, 0), with x measured."""

    def __init__(self, measured):
        self.measured = measured

    def rates(self, mesh, states, numbers):
        return np.stack(np.broadcast_arrays(states[..., 1], -numbers[..., :1] * states[..., 0]), axis=-1)

    def jumps(self, numbers):
        return np.array([[1.0, 0.0]]) + 0 * numbers[..., None]

    def residuals(self, states, numbers):
        return states[..., 0] - self.measured + 0 * numbers


def spring(k):
    mesh = Mesh(np.zeros(41, int), np.append(0, TIMES[:-1]), TIMES, np.arange(41))
    states = np.column_stack([np.interp(mesh.times, TIMES, np.cos(2 * TIMES)), 0 * mesh.times])
    return Path(Spring(np.cos(2 * TIMES)), mesh, states, np.ones(2), np.array([k]), np.arange(1), np.ones(1))


def test_the_method_has_order_five():
    coarse = solved(spring(4.0), refit=False)
    fine = solved(coarse.cut(np.full(41, 2)), refit=False)
    assert abs(coarse.residuals).max() / abs(fine.residuals).max() == pytest.approx(32, rel=0.1)


def test_a_mesh_is_refined_to_the_tolerance():
    path = solved(spring(4.0), refit=False)
    assert path.refined(1e-3, 1000) is path and path.refined(1e-9, 50) is path
    finer = solved(path.refined(1e-8, 1000), refit=False)
    assert abs(finer.residuals).max() < 1e-8 * len(finer.mesh) < abs(path.residuals).max()


def test_a_frequency_is_found_from_far_off_with_a_hidden_state():
    path = spring(40.0)
    for tightness in (0.01, 1, 20):
        path, _ = descend(path, Objective.at(path, tightness), 10, 1e-6)
    assert path.numbers[0] == pytest.approx(4, rel=1e-4)
    assert path.states[:, 1] == pytest.approx(-2 * np.sin(2 * path.mesh.times), abs=2e-3)


def test_the_banded_algebra_agrees_with_dense_matrices():
    path, generator = spring(4.0), np.random.default_rng(0)
    jacobian = DefectJacobian(path.mesh, path.by_states[0], path.weights)
    units = np.eye(path.states.size).reshape(-1, *path.states.shape)
    dense, vector = jacobian.times(units).reshape(len(units), -1), generator.normal(size=(1, *path.states.shape))
    change = np.einsum("pij,pj->pi", path.weights, path.moved(vector[0]).defects - path.defects)
    assert vector.ravel() @ dense == pytest.approx(change.ravel(), abs=1e-6)
    assert jacobian.transposed_times(vector).ravel() == pytest.approx(dense @ vector.ravel())
    assert jacobian.solve(vector).ravel() @ dense == pytest.approx(vector.ravel())


def test_a_tight_fit_has_the_sensitivities_of_the_solution():
    path = solved(spring(4.0), refit=False)
    jacobian = Linearised(path, Objective.at(path, 1e3)).jacobian[0, path.states.size :][:41]
    assert jacobian == pytest.approx(-TIMES * np.sin(2 * TIMES) / 4, abs=2e-3)
    assert solved(replace(path, numbers=np.array([4.1])), refit=True).numbers[0] == pytest.approx(4, rel=1e-4)
