import copy
import json
import pickle
import random
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import symnet
from symnet.errors import DamagedFileError
from symnet.nn import GNALU, NAC
from symnet.trained_ops.library import Library, describe, load_library, rebuild, save_library, untrained_library
from symnet.trained_ops.unit import StackedUnit

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format1" / "library"
FILES = ["library.json", "weights.safetensors"]
SIX, THREE = torch.tensor([6.0, 3.0], dtype=torch.float64)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "ops")


def mixed_library():
    exact = load_library("exact")
    square = StackedUnit([GNALU(1, 3, eps=0.5), GNALU(3, 2, gate="constant"), NAC(2, 1)])
    return Library("mixed", {**{name: exact[name] for name in exact}, "square": square}, exact.certificates)


def test_a_library_of_format_1_opens():
    library = load_library(FORMAT_1)
    assert library.exact
    assert [library[name](SIX, THREE).item() for name in ("add", "sub", "mul", "div")] == [9, 3, 18, 2]
    assert [library["sqrt"](THREE**2).item(), library["cbrt"](THREE**3).item()] == [3, 3]


def test_each_load_is_fresh_frozen_and_draws_no_random_numbers():
    state = torch.get_rng_state()
    first = load_library("exact")
    untrained_library(0)
    assert torch.equal(torch.get_rng_state(), state)
    assert not list(first.parameters())
    first["mul"].W_hat.zero_()
    assert not first.exact
    first.certificates["add"].clear()
    first["sub"].register_forward_hook(lambda *_: SIX)
    first.unfreeze()
    assert load_library("exact")["sub"](SIX, THREE) == 3
    assert not list(load_library("exact").parameters())
    assert load_library("exact").exact


def test_a_library_loaded_in_inference_mode_can_be_trained():
    with torch.inference_mode():
        library = load_library("exact")
    library.unfreeze()["add"](SIX, THREE).backward()
    assert library["add"].W_hat.grad is not None


@pytest.mark.parametrize("state", ["freeze", "unfreeze"])
def test_a_snapshot_is_frozen_independent_and_without_hooks(state):
    library = getattr(mixed_library(), state)()
    library["mul"].register_forward_hook(lambda *_: SIX)
    expected, snapshots = library["square"](SIX), []
    torch.func.grad(lambda x: snapshots.append(library.snapshot()) or x)(SIX)
    library.load_state_dict({name: 0 * raw for name, raw in library.state_dict().items()})
    (snapshot,) = snapshots
    assert not list(snapshot.parameters())
    assert snapshot["mul"](SIX, THREE) == 18
    assert pickle.loads(pickle.dumps(snapshot))["square"](SIX) == expected
    assert library.to("meta").snapshot()["mul"].read_out() == library["mul"].read_out()


def test_a_snapshot_takes_unfrozen_weights_as_they_are_now():
    library = load_library("exact").unfreeze()
    library["add"].W_hat.data[0, 1] *= -1
    assert library.snapshot()["add"](SIX, THREE) == 3


def test_a_library_loads_inside_a_function_transform():
    def product(x):
        library = load_library(FORMAT_1)
        assert library.exact
        return library["mul"](x, x)

    assert torch.func.grad(product)(THREE) == 6


def test_exact_needs_both_the_certificate_and_the_weights():
    library = load_library("exact")
    assert not Library("uncertified", {name: library[name] for name in library}).exact
    library["sqrt"].M_hat += 1e-9
    assert not library.exact


def test_stacked_and_unfrozen_units_round_trip(tmp_path):
    library = mixed_library().unfreeze()
    save_library(library, tmp_path / "new" / "ops")
    description = json.loads(json.dumps(describe(library)))
    for loaded in (load_library(str(tmp_path / "new" / "ops")), rebuild(description, library.state_dict())):
        assert (loaded.name, loaded.certificates, loaded.exact) == ("mixed", library.certificates, False)
        assert torch.equal(loaded["square"](SIX), library["square"](SIX))
        assert not list(loaded.parameters())


def test_edited_weights_load_with_a_warning_and_give_other_results(folder):
    weights = safetensors.torch.load((folder / FILES[1]).read_bytes())
    safetensors.torch.save_file(weights, folder / FILES[1])
    assert load_library(folder).exact
    weights["mul.W_hat"] = weights["div.W_hat"].clone()
    safetensors.torch.save_file(weights, folder / FILES[1])
    with pytest.warns(UserWarning, match="mul .* no longer match their certificate"):
        library = load_library(folder)
    assert not library.exact
    assert library["mul"](SIX, THREE) == 2


@pytest.mark.parametrize("name", FILES)
def test_a_cut_or_altered_file_never_gives_a_wrong_library(folder, name):
    whole, original, rng = (folder / name).read_bytes(), load_library(folder), random.Random(0)
    for length in rng.sample(range(len(whole) - 1), 40):
        (folder / name).write_bytes(whole[:length])
        with pytest.raises(DamagedFileError, match=name):
            load_library(folder)
    refused = 0
    for place in rng.sample(range(len(whole)), 300):
        (folder / name).write_bytes(whole[:place] + bytes([whole[place] ^ 1 << rng.randrange(8)]) + whole[place + 1 :])
        try:
            loaded = load_library(folder)
        except DamagedFileError:
            refused += 1
        else:
            assert describe(loaded) == describe(original)
            torch.testing.assert_close(loaded.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert refused > 280


@pytest.mark.parametrize("name", FILES)
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    with pytest.raises(symnet.SymnetError, match=f"{name} is missing") as caught:
        load_library(folder)
    assert isinstance(caught.value, FileNotFoundError)


def test_a_newer_format_asks_for_an_upgrade(folder):
    (folder / FILES[0]).write_text(json.dumps({"format": 2}))
    with pytest.raises(DamagedFileError, match="Upgrade symnet"):
        load_library(folder)


@pytest.mark.parametrize("ops", ["exakt", "", 3, FORMAT_1 / FILES[0]])
def test_an_unknown_library_lists_the_choices(ops):
    with pytest.raises(symnet.SymnetError, match="exact, paper, paper-e"):
        load_library(ops)


def test_a_failed_save_leaves_the_old_library_whole(folder, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full_disk)
    with pytest.raises(symnet.SymnetError, match="No space"):
        save_library(untrained_library(0), folder)
    assert sorted(path.name for path in folder.iterdir()) == FILES
    assert load_library(folder).exact


def places_in(data, path=()):
    yield path
    if isinstance(data, dict | list):
        for key in data if isinstance(data, dict) else range(len(data)):
            yield from places_in(data[key], (*path, key))


@pytest.mark.parametrize("junk", [None, -1, [[]], {"x": 1}])
def test_junk_anywhere_in_a_description_is_refused(junk):
    library = mixed_library()
    description = {**describe(library), "certificates": {}}
    for path in places_in({"root": description}):
        if not path:
            continue
        parent = holder = {"root": copy.deepcopy(description)}
        for key in path[:-1]:
            parent = parent[key]
        parent[path[-1]] = junk
        with pytest.raises(DamagedFileError):
            rebuild(holder["root"], library.state_dict())


@pytest.mark.parametrize("tensor", [None, torch.ones(2), torch.ones(2, 2), torch.ones(1, 2, dtype=torch.int64)])
@pytest.mark.parametrize("key", ["add.W_hat", "mul.G", "square.layers.1.M_hat"])
def test_missing_or_misshapen_weights_are_refused(key, tensor):
    library = mixed_library()
    with pytest.raises(DamagedFileError, match=key.partition(".")[0]):
        rebuild(describe(library), {**library.state_dict(), key: tensor})


def test_a_library_needs_the_five_operators():
    with pytest.raises(symnet.SymnetError, match="no unit for sub, mul, div, sqrt"):
        Library("short", {"add": load_library("exact")["add"]})
