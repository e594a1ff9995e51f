import pytest
import torch

from benchmarks import single_module
from benchmarks.single_module import BASELINES, OPERATIONS, Size
from symnet.nn import GNALU, NALU


def test_quick_mode(tmp_path, capsys):
    single_module.main(["--quick", "--out", str(tmp_path)])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.endswith("/9 |")]
    assert len(rows) == 15
    assert [row[-1] for row in rows if row[0] == "| symnet"] == ["9/9 |"] * 4


@pytest.mark.parametrize(("name", "kind"), [("NALU", NALU), ("G-NALU", GNALU)])
def test_the_batched_baselines_are_the_public_layers(name, kind):
    layer = kind(2, 1, generator=torch.Generator().manual_seed(0))
    x = torch.tensor([[0.5, -3.0], [12.0, 0.1]])
    raw = torch.cat([layer.W_hat, layer.M_hat, layer.G])
    torch.testing.assert_close(BASELINES[name].forward(raw, *x.unbind(-1)), layer(x)[:, 0])


@pytest.mark.parametrize("operation", OPERATIONS)
def test_success_ends_where_weights_are_off_by_1e_5(operation):
    a, b = single_module.draw(1, 100, torch.Generator().manual_seed(0), test=True).double()
    fn = OPERATIONS[operation]
    assert single_module.succeeded(operation, fn(a * (1 + 5e-6), b), a, b).all()
    assert not single_module.succeeded(operation, fn(a * (1 + 3e-5), b), a, b).any()


def test_a_resumed_run_equals_an_unbroken_one(tmp_path, monkeypatch):
    monkeypatch.setattr(single_module, "VALIDATE_EVERY", 10)
    unbroken = single_module.train_baseline(BASELINES["NMU"], Size(2, 30, 50), tmp_path / "whole.pt")
    stopped = single_module.train_baseline(BASELINES["NMU"], Size(2, 20, 50), tmp_path / "parts.pt")
    resumed = single_module.train_baseline(BASELINES["NMU"], Size(2, 30, 50), tmp_path / "parts.pt")
    assert torch.equal(resumed, unbroken)
    assert not torch.equal(stopped, unbroken)
