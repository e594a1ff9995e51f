"""The C builds for the platforms on which the tests do not run. benchmarks/platforms.py builds more of it."""

import pytest

import symnet
from benchmarks.platforms import TARGETS, cross_build
from symnet.compiler.targets.c.driver import driver_source
from symnet.compiler.targets.c.kernel import Kernel
from symnet.compiler.targets.c.routine import routine_of
from symnet.state import folded_graph, program_of

MAGIC = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"MZ")


@pytest.mark.parametrize("target, magic", list(zip(TARGETS, MAGIC, strict=True)))
def test_the_driver_a_kernel_and_exported_c_link(target, magic, tmp_path):
    net = symnet.compile("exp(x)*sin(x)*cos(x) + log(x) + sqrt(x) + gamma(x)")
    kernel = Kernel(routine_of(program_of(net, folded_graph(net)))[0], 8, 1000)
    for source in (driver_source(), kernel.source, symnet.to_c(net)):
        assert cross_build(source, target, tmp_path).startswith(magic)
