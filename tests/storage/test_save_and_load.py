import json
import os
import random

import pytest
import safetensors
import sympy as sp
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import symnet
from symnet.compiler.ir import limits
from symnet.storage import container
from tests.backends import assert_same, doubles, on_all_backends, using
from tests.strategies import BRANCHING, COMPLEX, REAL, formulas

x, y, k = sp.symbols("x y k")
u = sp.Function("u")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("saved")


def again(net, folder, **options):
    symnet.save(net, folder / "net.symnet")
    return symnet.load(folder / "net.symnet", **options)


def nudge(net):
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in net.parameters():
            parameter += 0.01 * torch.randn(parameter.shape, generator=generator)
    return net


@settings(max_examples=60)
@given(data=st.data(), grammar=st.sampled_from([REAL, BRANCHING, COMPLEX]), rewrite=st.booleans())
def test_random_formulas_come_back_bit_for_bit(folder, data, grammar, rewrite):
    trainable = data.draw(st.sampled_from([(), "floats", "units", ("floats", "units")]))
    domain = "complex" if grammar is COMPLEX else None
    net = symnet.compile(
        data.draw(formulas(grammar)), grammar.symbols, trainable=trainable, domain=domain, rewrite=rewrite
    )
    net = using(data.draw(st.sampled_from(["units", "torch"])), nudge(net))
    loaded = again(net, folder)
    point = doubles(0.3, -1.7, 0, 40), doubles(0.9, 0.2, -3, 1e-3), doubles(1.4, -0.6, 2, 0)
    torch.testing.assert_close(loaded(*point), net(*point), rtol=0, atol=0, equal_nan=True)
    assert (loaded.inputs, loaded.backend, loaded.domain) == (net.inputs, net.backend, net.domain)
    assert list(loaded.state_dict()) == list(net.state_dict())


@on_all_backends
def test_trained_parameters_come_back(folder, backend):
    net = using(backend, nudge(symnet.compile(k * x**2.0 + y, parameters={k: 1}, trainable=("floats", "units"))))
    net.params["k"].requires_grad_(False)
    loaded = again(net, folder)
    assert loaded.to_sympy() == net.to_sympy() and loaded.backend == backend
    assert [p.requires_grad for p in loaded.parameters()] == [p.requires_grad for p in net.parameters()]


def test_every_kind_of_leaf_and_key_comes_back(folder):
    t, i, dummy = sp.Symbol("t", positive=True), sp.Idx("i"), sp.Dummy("x", real=True)
    q, table, matrix = sp.Function("q", real=True)(t), sp.IndexedBase("K", real=True), sp.MatrixSymbol("M", 2, 2)
    odd = sp.Symbol("__import__('os').abort()\n")
    expr = {
        q: q * q.diff(t) + table[i] * dummy * sp.Float("0.1", 40) * sp.Catalan,
        ("a", 1, 2.5): [odd * 10**30 / 7, sp.Determinant(matrix), sp.IndexedBase("B")[1] * k],
        None: matrix.I,
    }
    inputs = [[q, q.diff(t)], i, dummy, odd, matrix, sp.IndexedBase("B")[1]]
    net = symnet.compile(expr, inputs, parameters={table: [1, 2], k: 1 - 2j})
    loaded = again(net, folder)
    assert loaded.inputs == net.inputs and loaded.to_sympy() == net.to_sympy()
    point = [1, 2], 1, 3, 4, [[1, 2], [3, 4]], 5
    assert all(torch.equal(value, net(*point)[key]) for key, value in loaded(*point).items())


def test_the_library_is_in_the_file(folder):
    paper, unfrozen = symnet.compile(x * y, ops="paper"), symnet.compile(x * y - 1).unfreeze()
    with torch.no_grad():
        unfrozen.units["mul"].M_hat.fill_(3)
    for net in (paper, unfrozen):
        loaded = again(net, folder)
        assert loaded(2, 3).item() == net(2, 3).item() not in (5, 6)
        assert len(list(loaded.parameters())) == len(list(net.parameters()))


def test_functions_are_given_again_and_get_their_weights(folder):
    net = symnet.compile(u(x).diff(x) * u(x), functions={(u,): nn.Linear(1, 1)})
    assert_same(again(net, folder, functions={("u",): nn.Linear(1, 1)})(doubles(2)), net(doubles(2)).detach())
    with pytest.raises(symnet.SymnetError, match=r"Pass functions=\{\('u',\)"):
        again(net, folder)
    with pytest.raises(symnet.SymnetError, match="do not fit"):
        again(net, folder, functions={(u,): nn.Linear(1, 2)})


def test_a_trained_operator_is_in_the_file(folder):
    net = symnet.compile(u(x, y), functions={u: symnet.train_op(lambda a, b: a * b * b, 2, progress=False)})
    assert again(net, folder)(-2, 3).item() == -18


def test_a_file_cut_or_altered_at_random_is_refused(folder):
    path, draw = folder / "damaged", random.Random(0)
    symnet.save(symnet.compile(k * x + 2.5, parameters={k: 1}), path)
    whole = path.read_bytes()
    damaged = [b"", whole + b"\0", *(whole[: draw.randrange(len(whole))] for _ in range(100))]
    for position in [*range(200), *draw.sample(range(len(whole)), 300)]:
        damaged.append(whole[:position] + bytes([whole[position] ^ 1 << draw.randrange(8)]) + whole[position + 1 :])
    for content in damaged:
        path.write_bytes(content)
        with pytest.raises(symnet.SymnetError, match="damaged"):
            symnet.load(path)


def test_files_of_other_kinds(folder, monkeypatch):
    torch.save({}, folder / "pickle")
    for path, message in (
        (folder / "pickle", "not made by symnet.save"),
        (folder / "no", "cannot read"),
        (folder, "cannot read"),
    ):
        with pytest.raises(symnet.SymnetError, match=message):
            symnet.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(symnet.storage, "format_for", lambda formula: container.FORMAT + 1)
        symnet.save(symnet.compile(x), folder / "newer")
    with pytest.raises(symnet.SymnetError, match=r"newer.*Upgrade"):
        symnet.load(folder / "newer")


@pytest.mark.parametrize(
    ("part", "value"),
    [
        ("nodes", [["input", [], [0, []]], ["sin", [1], None]]),
        ("nodes", [["input", [], [0, []]], ["system", [0], None]]),
        ("nodes", [["input", [], [0, []]], ["product", [0], ["print(1)"]]]),
        ("nodes", [["input", [], [0, []]], ["constant", [], {"int": ["f" * 9000]}]]),
        ("inputs", [[{"call": ["sin", ["print(1)"]]}, "x", [], False]]),
        ("inputs", [[{"call": ["sympify", []]}, "x", [], False]]),
        ("layout", ["matrix", 0, [10**9, 10**9], [], []]),
    ],
    ids=range(7),
)
def test_a_sound_checksum_does_not_excuse_the_content(folder, capsys, part, value):
    symnet.save(symnet.compile(sp.sin(x)), path := folder / "edited")
    description, tensors = container.read_container(path)
    description["formula"][part] = value
    container.write_container(path, description, tensors)
    with pytest.raises(symnet.SymnetError):
        symnet.load(path)
    assert not capsys.readouterr().out


def test_loading_obeys_the_limit_on_nodes(folder, monkeypatch):
    symnet.save(symnet.compile(sp.sin(x) + y), folder / "large")
    monkeypatch.setattr(limits, "MAX_NODES", 3)
    with pytest.raises(symnet.SymnetError, match="limit of 3 graph nodes"):
        symnet.load(folder / "large")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    symnet.save(symnet.compile(x + 1), tmp_path / "net")
    for bad in (nn.Linear(1, 1), symnet.compile({object(): x}), symnet.compile(x).to("meta")):
        with pytest.raises(symnet.SymnetError):
            symnet.save(bad, tmp_path / "net")

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(symnet.SymnetError, match="No space"):
        symnet.save(symnet.compile(x + 2), tmp_path / "net")
    assert symnet.load(tmp_path / "net")(1).item() == 2 and os.listdir(tmp_path) == ["net"]


def test_the_file_is_plain_safetensors(folder):
    symnet.save(symnet.compile(x + y), folder / "plain")
    with safetensors.safe_open(folder / "plain", "np") as file:
        assert file.metadata()["symnet_format"] == "1"
        assert json.loads(file.get_tensor("description").tobytes())["formula"]["nodes"][-1] == ["sum", [0, 1], [1, 1]]


def test_a_path_that_no_file_can_have():
    with pytest.raises(symnet.SymnetError, match="null"):
        symnet.save(symnet.compile("x"), "a\0b")
    with pytest.raises(symnet.SymnetError, match="null"):
        symnet.load("a\0b")
