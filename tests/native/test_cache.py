"""The build cache, and machines with no working compiler."""

import os
import shlex
import shutil

import pytest
import sympy as sp
import torch

import symnet
from symnet.compiler.environment import torch_internals
from symnet.compiler.targets.c import cache, driver, toolchain
from tests.native.agreement import assert_agree, both, random, values_and_gradients

SOURCE = "int answer(void) { return 42; }"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SYMNET_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "kernels"


@pytest.fixture
def builds(monkeypatch):
    made = []

    def build(command, source, *others):
        made.append((command, source))
        return toolchain.build(command, source, *others)

    monkeypatch.setattr(cache, "build", build)
    return made


def test_a_formula_is_built_once(builds):
    both("x*y + 12345")
    first = len(builds)
    both("a*b + 12345")
    assert len(builds) == first > 0


def test_source_flags_and_processor_are_all_in_the_key(folder, monkeypatch):
    cache.load(SOURCE)
    monkeypatch.setenv("CC", shlex.join((*toolchain.find_compiler(), "-DANOTHER_FLAG")))
    cache.load(SOURCE)
    assert cache.load(SOURCE.replace("42", "43")).answer() == 43
    other = toolchain.processor()._replace(flags=("-DANOTHER_PROCESSOR",))
    monkeypatch.setattr(toolchain, "processor", lambda: other)
    cache.load(SOURCE)
    assert len(list(folder.iterdir())) == 4 and folder.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "swapped"])
def test_a_damaged_entry_is_built_again(folder, builds, damage):
    running = cache.load(SOURCE)
    (entry,) = folder.iterdir()
    whole = entry.read_bytes()
    cache.load(SOURCE.replace("42", "43"))
    (other,) = set(folder.iterdir()) - {entry}
    flipped = whole[:900] + bytes([whole[900] ^ 1]) + whole[901:]
    entry.write_bytes(
        {"empty": b"", "cut": whole[: len(whole) // 2], "flipped": flipped, "swapped": other.read_bytes()}[damage]
    )
    assert running.answer() == 42
    for _ in range(2):
        assert cache.load(SOURCE).answer() == 42 and len(builds) == 3


def test_a_folder_that_others_can_write_to_is_not_used(folder):
    folder.mkdir(parents=True)
    folder.chmod(0o777)
    assert cache.load(SOURCE.replace("42", "44")).answer() == 44
    assert not list(folder.iterdir())


def test_a_cache_that_cannot_be_made_costs_only_time(folder):
    folder.parent.write_text("a file in the way")
    assert cache.load(SOURCE.replace("42", "45")).answer() == 45


def test_old_entries_are_removed(folder, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_ENTRIES", 4)
    folder.mkdir(parents=True, mode=0o700)
    for age in range(4):
        (folder / f"{age}.so").touch()
        os.utime(folder / f"{age}.so", (age, age))
    cache.load(SOURCE)
    names = {entry.name for entry in folder.iterdir()}
    assert len(names) == 3 and names > {"2.so", "3.so"}


def test_processes_that_build_at_once_all_get_a_whole_library(folder):
    def load_in_children():
        return [os.fork() or os._exit(cache.load(SOURCE.replace("42", "46")).answer()) for _ in range(4)]

    codes = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in load_in_children()]
    assert codes == [46] * 4 and len(list(folder.iterdir())) == 1


def test_no_name_reaches_the_compiler(builds):
    names = ['zq*/ "); abort(); /*', "zq\n#error", "$(zq)"]
    a, b, c = map(sp.Symbol, names)
    native, reference = both({names[0]: a * b * c + 54321}, [a, b], parameters={c: 2.0})
    assert native(**{names[0]: 3.0, names[1]: 4.0})[names[0]] == 54345
    torch.testing.assert_close(*(values_and_gradients(net, random(3), random(3)) for net in (native, reference)))
    assert builds and "zq" not in repr(builds)


@pytest.fixture
def no_compiler_on_the_path(monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")


def test_the_compiler_from_pip_builds_where_the_path_has_none(no_compiler_on_the_path, builds):
    assert_agree(both("exp(x)*tan(y) + 2468"), random(9), random(9, seed=1))
    assert builds and all("ziglang" in command[0] for command, _ in builds)


def test_the_compiler_from_pip_takes_over_from_a_broken_one(no_compiler_on_the_path, tmp_path, monkeypatch):
    (tmp_path / "cc").symlink_to(shutil.which("false", path=os.defpath))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert cache.load(SOURCE.replace("42", "47")).answer() == 47


@pytest.mark.parametrize("is_chosen", [False, True])
def test_a_cached_kernel_loads_with_no_compiler_at_all(folder, monkeypatch, is_chosen):
    monkeypatch.setenv("CC", shlex.join(toolchain.find_compiler()) * is_chosen)
    both("x + 1357")
    monkeypatch.setattr(cache, "_loaded", {})
    monkeypatch.setattr(toolchain, "zig_compiler", lambda: None)
    monkeypatch.setenv("CC", "")
    monkeypatch.setenv("PATH", "")
    assert symnet.compile("x + 1357").fuse("native")(1) == 1358
    with pytest.raises(symnet.SymnetError, match="pip install ziglang"):
        symnet.compile("x + 1358").fuse("native")


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", "true"])
def test_without_a_working_compiler(monkeypatch, tmp_path, compiler):
    saved = both("x + 1")[0].__reduce_ex__(2)
    monkeypatch.setenv("SYMNET_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CC", compiler)
    net = symnet.compile("x + 1")
    assert net.fuse().backend == "torch" and net.fuse()(1) == 2
    with pytest.raises(symnet.SymnetError, match="unset it"):
        net.fuse("native")
    restored = saved[0]()
    restored.__setstate__(saved[2])
    assert restored.backend == "torch"


@pytest.mark.parametrize(
    "script",
    [
        "echo junk > library.so",
        "cp source.c library.so",
        ": > library.so",
        'echo "int other;" > source.c; {cc} "$@"',
        '{cc} "$@"; head -c 1000 library.so > cut; mv cut library.so',
    ],
)
def test_junk_from_a_broken_compiler_is_refused_and_not_kept(folder, tmp_path, monkeypatch, script):
    real, inner = shlex.join(toolchain.find_compiler()), tmp_path / "inner"
    # The wrapper never changes, so the key does not either.
    monkeypatch.setenv("CC", f"sh {inner}")
    inner.write_text(script.format(cc=real))
    source = f"{SOURCE} /* {len(script)} */"
    with pytest.raises(toolchain.BuildError):
        cache.load(source)
    assert not list(folder.iterdir())
    inner.write_text(f'{real} "$@"')
    assert cache.load(source).answer() == 42


def test_the_compiler_need_not_know_the_vector_maths_library(builds):
    native, reference = both("sin(x) + 4321")
    torch.testing.assert_close(native(random(9)), reference(random(9)))
    assert builds and not any("mvec" in word for command, _ in builds for word in command)


def test_options_in_cc_hide_no_kernel(folder, monkeypatch):
    monkeypatch.setenv("CC", shlex.join((*toolchain.find_compiler(), "-fvisibility=hidden")))
    assert cache.load(SOURCE).answer() == 42


def test_a_compiler_that_goes_away_after_fusing(monkeypatch):
    nets = both("x*y + 777")
    monkeypatch.setenv("CC", "no-such-compiler")
    for dtype in (torch.float64, torch.float32):
        a = random(4, dtype=dtype).requires_grad_()
        torch.testing.assert_close(*(values_and_gradients(net, a, a) for net in nets))


def test_a_torch_that_lacks_what_the_driver_asks_of_it(monkeypatch):
    monkeypatch.setattr(torch_internals, "driver_objects", lambda: torch._C.no_such_function)
    driver.load_driver.cache_clear()
    assert symnet.compile("x + 1").fuse().backend == "torch"
