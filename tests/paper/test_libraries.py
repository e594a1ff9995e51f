"""`train_paper`, and the two libraries that it made."""

import pytest
import torch

import symnet
from symnet.trained_ops.layers import GNAC, GNALU, NAC, NALU
from symnet.trained_ops.library import load_library, save_library
from symnet.trained_ops.training.paper import best_library, train_paper
from symnet.trained_ops.training.paper_batch import Recipe
from symnet.trained_ops.training.paper_tasks import OPERATORS, Seeds, Task

TINY = Recipe(samples=128, batch=64, epochs=1)


def train(seed, **options):
    return train_paper(seed, progress=False, candidates=3, recipe=TINY, **options)


def untrained_runs(seeds):
    tasks = [Task.of_paper(operator, 20, gated=True) for operator in OPERATORS]
    return {task: task.start(seeds, gated=True, golden=True) for task in tasks}


def test_a_seed_gives_one_library_that_survives_saving(tmp_path):
    save_library(train(3, golden=False), tmp_path)
    loaded = load_library(tmp_path)
    assert loaded.name == "paper-e" and not loaded.exact
    with torch.inference_mode():
        again = train(3, golden=False)
    torch.testing.assert_close(loaded.state_dict(), again.state_dict(), rtol=0, atol=0)
    assert not torch.equal(loaded["mul"].layers[0].G, train(-4, golden=False)["mul"].layers[0].G)


def test_a_seed_must_be_an_integer():
    with pytest.raises(symnet.SymnetError, match="integer"):
        train(1.5)


def test_the_run_with_the_least_validation_error_is_kept():
    seeds = Seeds(0, 5)
    runs = untrained_runs(seeds)
    library = best_library(runs, seeds, TINY)
    for task, networks in runs.items():
        x, target = task.examples(Seeds(0, 1), "validation", TINY.samples)
        candidates = [*map(networks.unit, range(5)), library[task.operator]]
        *errors, kept = [(unit(*x[0]) - target).square().mean().item() for unit in candidates]
        assert kept == min(errors) == pytest.approx(library.certificates[task.operator]["validation_error"])


def test_diverged_runs_are_passed_over_and_never_shipped():
    seeds = Seeds(0, 2)
    runs = untrained_runs(seeds)
    division = runs[Task.of_paper("div", 20, gated=True)]
    division.raw[0] = torch.nan
    assert best_library(runs, seeds, TINY).certificates["div"]["chosen"]["run"] == 1
    division.raw[1] = torch.nan
    with pytest.raises(symnet.SymnetError, match="div unit diverged"):
        best_library(runs, seeds, TINY)


@pytest.mark.parametrize(("name", "nac", "nalu"), [("paper", GNAC, GNALU), ("paper-e", NAC, NALU)])
@pytest.mark.parametrize("operator", OPERATORS)
def test_shipped_units_are_the_papers_and_match_their_certificates(name, nac, nalu, operator):
    library = load_library(name)
    unit, certificate = library[operator], library.certificates[operator]
    gated = operator not in ("add", "sub")
    assert [(type(layer), layer.out_features) for layer in unit.layers] == [(nalu if gated else nac, n) for n in (3, 1)]
    assert not gated or all((layer.gate, layer.eps) == ("input", 1e-7) for layer in unit.layers)
    schedule = [certificate["recipe"][key] for key in ("samples", "batch", "epochs", "rates")]
    assert schedule == [2**16, 1024, 100, [1e-2, 1e-3, 1e-4]]
    assert certificate["training_range"] == [0 if gated else -20, 20]
    for key, reach in [("held_out_error", 1), ("extrapolation_error", 5)]:
        x, target = Task.of_paper(operator, 20, gated=gated).examples(Seeds(0, 1), "test", 2**16, reach)
        assert (unit(*x[0]) - target).square().mean().item() == pytest.approx(certificate[key], rel=1e-6, abs=0)


@pytest.mark.parametrize("name", ["paper", "paper-e"])
def test_a_formula_on_a_shipped_library_is_its_units_with_the_signs_put_back(name):
    a, b, c, d, e, f = Seeds(0, 1).uniform("test", 6, 200)[0] * 30 - 15
    d = d.abs()
    units = load_library(name)
    quotient = units["div"](b.abs(), c.abs())
    product = b.sign() * c.sign() * units["mul"](quotient, units["sqrt"](d))
    by_hand = units["add"](units["sub"](units["add"](a, product), e), units["square"](f.abs()))
    net = symnet.compile("a + b/c*sqrt(d) - e + f^2", ops=name, rewrite=False)
    torch.testing.assert_close(net(a, b, c, d, e, f), by_hand, rtol=1e-10, atol=1e-10)
    torch.testing.assert_close(net.fuse("torch")(a, b, c, d, e, f), by_hand, rtol=1e-10, atol=1e-10)
    assert 1e-3 < (by_hand - (a + b / c * d.sqrt() - e + f**2)).abs().median() < 1
