"""The batched trainer against the layers, autograd and the formulas."""

import dataclasses
import math

import pytest
import torch

from symnet.trained_ops.layers import GNAC, GNALU, NAC, NALU
from symnet.trained_ops.training.paper_batch import Networks, Recipe, optimise
from symnet.trained_ops.training.paper_tasks import OPERATORS, Seeds, Task

PHI = (1 + math.sqrt(5)) / 2
KINDS = [(False, False, NAC), (False, True, GNAC), (True, False, NALU), (True, True, GNALU)]
SHORT = Recipe(samples=256, batch=64, epochs=2)


def problem(arity, gated, golden):
    seeds = Seeds(5, 3)
    networks = Networks.start(seeds.generators("start"), arity, gated=gated, golden=golden)
    x, target = 6 * seeds.uniform("x", arity, 16) - 3, seeds.uniform("target", 1, 16)
    return dataclasses.replace(networks, raw=2 * networks.raw.double()), x, target


def by_the_formulas(raw, x, base, magnitude_gate):
    """One seed's network, straight from the paper's equations."""
    arity = len(x)
    for part in (raw[:, : 3 * arity].reshape(-1, 3, arity), raw[:, 3 * arity :].reshape(-1, 1, 3)):
        w = (base ** part[0] - base ** -part[0]) / (base ** part[0] + base ** -part[0]) / (1 + base ** -part[1])
        if len(part) == 2:
            x = w @ x
        else:
            gate = 1 / (1 + base ** -(part[2] @ (x.abs() if magnitude_gate else x)))
            x = gate * (w @ x) + (1 - gate) * ((x.abs() + 1e-7) ** w[..., None]).prod(1)
    return x


@pytest.mark.parametrize("arity", [1, 2, 6])
@pytest.mark.parametrize(("gated", "golden", "kind"), KINDS)
def test_each_row_is_the_stack_of_layers_that_it_becomes(arity, gated, golden, kind):
    networks, x, _ = problem(arity, gated, golden)
    for seed, output in enumerate(networks(x)):
        unit = networks.unit(seed)
        assert [(type(layer), layer.W.shape) for layer in unit.layers] == [(kind, (3, arity)), (kind, (1, 3))]
        torch.testing.assert_close(output[0], unit(*x[seed]), rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("golden", [False, True])
@pytest.mark.parametrize(("gated", "magnitude_gate"), [(False, False), (True, False), (True, True)])
def test_values_and_written_gradients_follow_the_formulas(gated, magnitude_gate, golden):
    networks, x, target = problem(2, gated, golden)
    networks = dataclasses.replace(networks, magnitude_gate=magnitude_gate)
    raw = networks.raw.clone().requires_grad_()
    base = PHI if golden else math.e
    outputs = torch.stack([by_the_formulas(*row, base, magnitude_gate) for row in zip(raw, x, strict=True)])
    (outputs - target).square().mean(2).sum().backward()
    torch.testing.assert_close(networks(x), outputs, rtol=1e-11, atol=1e-13)
    torch.testing.assert_close(networks.gradient(x, target), raw.grad, rtol=1e-9, atol=1e-12)


def test_training_is_nadam_on_the_layers():
    networks, x, target = problem(2, gated=True, golden=True)
    unit = networks.unit(1).unfreeze()
    optimiser = torch.optim.NAdam(unit.parameters(), eps=1e-7)
    for rate in [1e-2] * 4 + [1e-3] * 4 + [1e-4] * 4:
        optimiser.param_groups[0]["lr"] = rate
        optimiser.zero_grad()
        (unit(*x[1]) - target[1, 0]).square().mean().backward()
        optimiser.step()
    before = networks(x)
    optimise(networks.raw, networks.gradient, x, target, Recipe(epochs=4))
    torch.testing.assert_close(networks(x)[1, 0], unit(*x[1]), rtol=1e-8, atol=1e-10)
    assert not torch.allclose(before, networks(x), rtol=1e-3)


def test_an_epoch_visits_each_sample_once_with_its_own_target():
    x = torch.arange(20.0).view(2, 1, 10)
    seen = []

    def gradient(batch, target):
        assert torch.equal(target, -batch)
        seen.append(batch)
        return torch.zeros(2)

    optimise(torch.zeros(2), gradient, x, -x, Recipe(batch=4, epochs=2, rates=(0.1,)))
    first, second = torch.cat(seen[:3], 2), torch.cat(seen[3:], 2)
    assert torch.equal(first.sort(2).values, x) and torch.equal(second.sort(2).values, x)
    assert not torch.equal(first, second)


def test_a_run_depends_neither_on_the_others_nor_on_their_divergence():
    task = Task.of_paper("mul", 10, gated=True)
    few, many = (task.start(Seeds(1, count), gated=True, golden=True) for count in (2, 4))
    many.raw[3] = torch.nan
    task.train(few, Seeds(1, 2), SHORT)
    task.train(many, Seeds(1, 4), SHORT)
    torch.testing.assert_close(few.raw, many.raw[:2])
    assert task.errors(many, Seeds(1, 4), "test", 64).isinf().tolist() == [False, False, False, True]


def test_the_golden_base_is_base_e_with_a_smaller_rate_and_start():
    golden, x, target = problem(2, gated=True, golden=True)
    matched, unmatched = (Networks(golden.raw * math.log(PHI), golden=False) for _ in range(2))
    for networks, rate in [(golden, 0.01), (matched, 0.01 * math.log(PHI)), (unmatched, 0.01)]:
        optimise(networks.raw, networks.gradient, x, target, Recipe(epochs=20, rates=(rate,)))
    assert (golden(x) - matched(x)).abs().max() < 1e-3 * (golden(x) - unmatched(x)).abs().max()


def test_training_leaves_the_process_as_it_was():
    task = Task.of_paper("add", 10, gated=False)
    random_state = torch.get_rng_state()
    torch.set_num_threads(2)
    try:
        task.train(task.start(Seeds(0, 1), gated=False, golden=True), Seeds(0, 1), SHORT)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    assert torch.tensor(1e-30) * 1e-10 > 0
    assert torch.equal(random_state, torch.get_rng_state())


@pytest.mark.parametrize("operator", OPERATORS)
def test_samples_fill_their_range_and_a_nalu_sees_nothing_negative(operator):
    x, target = Task.of_paper(operator, 10, gated=True).examples(Seeds(0, 2), "test", 1000, reach=5)
    assert 0 < x.min() < 1 and 49 < x.max() <= 50 and target.min() >= 0
    assert not torch.equal(x[0], x[1])
    x, _ = Task.of_paper(operator, 10, gated=False).examples(Seeds(0, 2), "test", 1000)
    assert (x.min() < -9) == (operator in ("add", "sub"))
