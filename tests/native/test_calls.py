"""The driver: shapes, strides, dtypes, sums, threads and memory."""

import concurrent.futures
import gc
import math
import multiprocessing
import signal
import sys

import numpy as np
import pytest
import sympy as sp
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import symnet
from symnet.compiler.environment import torch_internals
from symnet.compiler.targets.c import driver, forward
from symnet.compiler.targets.c.function import Family
from symnet.compiler.targets.c.gradients import recorder_of
from symnet.compiler.targets.c.kernel import Kernel
from symnet.compiler.targets.c.routine import routine_of
from symnet.state import folded_graph, program_of
from tests.native.agreement import assert_agree, both, ran_natively, random

x, y, z, k = sp.symbols("x y z k")
pytestmark = pytest.mark.usefixtures("no_torch_backward")


@pytest.fixture(scope="module")
def nets():
    return both(k * x * sp.sin(y) + x, parameters={k: 1.5})


@pytest.fixture(scope="module")
def grouped():
    unused = sp.Symbol("unused")
    return both(sp.Matrix([[x * z, 1], [k, y**2]]), [[x, unused, y], z], parameters={k: 2.0})


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@st.composite
def views(draw, batch, trailing, dtype):
    """A tensor that broadcasts to `batch`, with its axes in any order in memory, stepped or expanded."""
    kept = batch[draw(st.integers(0, len(batch))) :]
    shape = [*(draw(st.sampled_from([size, size, 1])) for size in kept), *trailing]
    steps = [draw(st.sampled_from([1, 1, 2, 0])) for _ in shape]
    order = draw(st.permutations(range(len(shape))))
    stored = random(*(shape[axis] * steps[axis] if steps[axis] else 1 for axis in order), dtype=dtype)
    view = stored.permute([order.index(axis) for axis in range(len(shape))])
    return view[tuple(slice(None, None, step or 1) for step in steps)].expand(shape)


@settings(max_examples=100)
@given(st.data(), st.sampled_from([torch.float64, torch.float32]))
def test_any_shapes_and_strides(nets, grouped, data, dtype):
    batch = data.draw(st.lists(st.sampled_from([0, 1, 2, 3, 3, 16, 37]), max_size=3))
    first, second, members = (data.draw(views(batch, trailing, dtype)) for trailing in ((), (), (3,)))
    assert_agree(nets, first, second)
    assert_agree(grouped, members, second)


@pytest.mark.parametrize("rows", [255, 256, 257, 4099, 70_001])
def test_long_batches(nets, grouped, rows):
    assert_agree(nets, random(rows), random(rows, seed=1))
    assert_agree(grouped, random(rows, 3), random(rows))


def test_every_way_of_calling(nets):
    native, reference = nets
    a, b = random(5), random(5, seed=1)
    for result in (native(y=b, x=a), native(a, y=b), native({x: a, "y": b}), native(a.numpy(), b.tolist())):
        assert ran_natively(result) and torch.equal(result, native(a, b))
    others = [
        (2, 0.5),
        (3, b),
        (True, b),
        (a.float(), 0.5),
        (a.float(), b),
        (a.float(), b[0]),
        (a.half(), b.half()),
        (a.long(), b),
    ]
    for args in [*others, (np.float32(2), a.bfloat16()), (torch.complex(b, a).conj().imag, b), (a._neg_view(), b)]:
        for mode in (torch.enable_grad, torch.no_grad):
            with mode():
                torch.testing.assert_close(native(*args), reference(*args))


def test_bad_calls_raise_what_the_torch_code_raises(nets, grouped):
    a = random(5)
    for pair, args, named in (
        (nets, (a,), {}),
        (nets, (a, a, a), {}),
        (nets, (a,), {"x": a, "y": a}),
        (nets, (a, random(4)), {}),
        (nets, (a, 1j * a), {}),
        (nets, (a, "text"), {}),
        (nets, (a, 10**400), {}),
        (nets, (a, a.to_sparse()), {}),
        (grouped, (1.0, a), {}),
        (grouped, (random(5, 4), a), {}),
        (grouped, (a[0], a), {}),
    ):
        messages = []
        for net in pair:
            with pytest.raises(symnet.SymnetError) as caught:
                net(*args, **named)
            messages.append(str(caught.value))
        assert messages[0] == messages[1]


def test_parameters_with_batch_axes_or_entries_or_no_inputs(nets):
    arguments = {"params.k": random(4, 1).requires_grad_()}, (random(9), random(9, seed=1))
    native, reference = (torch.func.functional_call(net, *arguments) for net in nets)
    assert ran_natively(native)
    torch.testing.assert_close(
        *((r, torch.autograd.grad(r.sum(), arguments[0]["params.k"])) for r in (native, reference))
    )
    table = sp.IndexedBase("w")
    assert_agree(both(table[0] * x + table[2], parameters={table: random(5)}), random(7))
    assert_agree(both([k**2, 3], parameters={k: 2.0}))


def test_results_keep_their_structure_and_own_their_memory():
    native, reference = both({"a": (x, [x, y]), "b": x, 3: sp.Array([[[y]]])})
    a = random(4)
    results = native(a, a)
    torch.testing.assert_close(results, reference(a, a))
    assert type(results["a"]) is type(reference(a, a)["a"])
    assert len({a.data_ptr(), results["a"][0].data_ptr(), results["b"].data_ptr()}) == 3


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_parameter_gradients_are_summed_accurately(dtype):
    native, _ = both(k * x, parameters={k: 1.0})
    terms = torch.full((1_000_003,), 0.1, dtype=dtype)
    (total,) = torch.autograd.grad(native(terms).sum(), native.params["k"])
    assert total.item() == pytest.approx(math.fsum(terms.tolist()), rel=1e-15)
    terms[5] = math.inf
    assert torch.autograd.grad(native(terms).sum(), native.params["k"])[0] == math.inf


def run_large(net):
    a = random(100_003).requires_grad_()
    result = net(a, a.detach().flip(0))
    return result, *torch.autograd.grad(result, (a, net.params["k"]), result.detach())


def test_the_number_of_threads_changes_no_bit(nets, two_threads):
    parallel = run_large(nets[0])
    torch.set_num_threads(1)
    assert all(map(torch.equal, parallel, run_large(nets[0])))


def test_calls_from_several_threads_while_kernels_are_built(two_threads):
    native, reference = both(k * x * sp.cos(y), parameters={k: 1.25})
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run_large, [native] * 8))
    for result in results:
        torch.testing.assert_close(result, run_large(reference))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_threads(nets, two_threads):
    a = random(30_000)
    expected = nets[0](a, a).tolist()
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(nets[0](a, a).tolist() != expected))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_a_forward_call_allocates_only_its_result(grouped):
    members, last = random(3, 1000).T, random(2000)[::2]
    with torch.profiler.profile(profile_memory=True) as profile:
        result = grouped[0](members, last)
    assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) == result.nbytes


def test_calls_leak_no_references(nets):
    a, b = random(5).requires_grad_(), random(5)
    watched = (a, b, nets[0].params["k"], torch.Tensor, torch.float64)

    def counts_after_calls():
        for _ in range(1000):
            nets[0](a, b[:, None].expand(5, 5)).sum().backward()
        gc.collect()
        return [sys.getrefcount(item) for item in watched], sys.getallocatedblocks()

    before, after = counts_after_calls(), counts_after_calls()
    # Caches move the count of blocks a little. A leak would add one or more for each call.
    assert after[0] == before[0] and after[1] - before[1] < 1000


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_entries_that_lie_side_by_side_in_any_number(dtype):
    members = sp.symbols("m:11")
    used = [*members[:2], *members[3:9], members[10]]
    nets = both({n: sp.Array([a * used[0] for a in used[:n]]) for n in (2, 4, 7, 9)}, [members])
    for rows in (1, 2, 4, 5, 67, 300):
        assert_agree(nets, random(rows, 11, dtype=dtype))
    assert_agree(nets, random(11, dtype=dtype))


def test_a_torch_that_exports_no_flags_of_tensors(nets, monkeypatch):
    assert any(torch_internals.libtorch_entries()) or sys.platform != "linux"
    with monkeypatch.context() as patch:
        patch.setattr(torch_internals, "_FLAG_SYMBOLS", ("no_such_symbol",) * 2)
        driver.load_driver.__wrapped__()
    try:
        assert_agree(nets, random(6, 1), random(14)[::2])
        assert torch.equal(nets[0](random(5)._neg_view(), 2), nets[0](-random(5), 2))
    finally:
        driver.load_driver.__wrapped__()


def test_float32_beside_a_python_number_is_computed_in_float64_with_no_conversion(monkeypatch):
    native, reference = both("(x - y)*k", parameters={"k": 2.0})
    a = torch.tensor([0.1, 0.5, 3, 0.1, 7], requires_grad=True)
    monkeypatch.setattr(forward._Runner, "converted", None)
    result = native(a, 0.1)
    assert result.dtype == torch.float32 and torch.equal(result, reference(a, 0.1)) and result[0] > 0
    by_a, by_k = torch.autograd.grad(result.sum(), (a, native.params["k"]))
    assert by_a.tolist() == [2] * 5 and by_k.item() == pytest.approx((a.double() - 0.1).sum().item(), rel=1e-15)
    assert native.numpy()(a.detach().numpy(), 0.1).tolist() == result.tolist()


def test_numbers_and_integers_need_no_conversion(nets, monkeypatch):
    whole = torch.arange(-3, 40)
    calls = [(2.5, random(43)), (whole, 3), (whole.int()[::2, None], random(3)), (whole, random(43).float())]
    nets[0](*calls[-1])
    monkeypatch.setattr(forward._Runner, "converted", None)
    for args in calls:
        results = [net(*args) for net in nets]
        assert ran_natively(results[0])
        torch.testing.assert_close(*((r, torch.autograd.grad(r.sum(), nets[0].params["k"])[0].to(r)) for r in results))


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_ends_a_long_call(threads, two_threads):
    torch.set_num_threads(threads)
    native, _ = both(k * sum(sp.sin(n * x) for n in range(1, 9)), parameters={k: 1.0})
    # The gradient alone is computed, and takes no memory: a hundred billion rows, and an hour of work.
    one = torch.ones((), dtype=torch.float64)
    rows = one.expand(10**11)
    function = Family(routine_of(program_of(native, folded_graph(native)))[0], 1000).variant(8, False)
    pullback = recorder_of(function).pullback(bytes([driver.Need.FIXED, driver.Need.VARYING]))
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        pullback.gradients((one, native.params["k"]), [one])
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        with pytest.raises(KeyboardInterrupt):
            pullback.gradients((rows, native.params["k"]), [rows])
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert native(one * 0) == 0


@pytest.mark.parametrize("rows", [1, 100_000])
def test_a_plan_hears_of_steps_that_left_the_range(rows, two_threads):
    net = symnet.compile("x*y", rewrite=False)
    kernel = Kernel(routine_of(program_of(net, folded_graph(net)))[0], 8, 100)
    launch, heard = driver.load_driver().launch, []
    for last in (2.0, 1e200, 1e-200, 2.0):
        a = torch.ones(rows, dtype=torch.float64)
        a[-1] = last
        plan = driver.LaunchPlan(
            kernel.build(), recompute=lambda r, _: r[0].neg_() is None, alarms=driver.Alarm.OUT_OF_RANGE
        )
        heard.append(launch((plan,), (a, a))[0][-1].signbit().item())
    assert heard == [False, True, True, False]
