import sys
from concurrent.futures import ThreadPoolExecutor

import mpmath
import pytest
import sympy as sp

import symnet


def compiled(n):
    return symnet.compile(f"x + besselj(1, {n}/7) + erf({n}.5)*zeta({n}.25)")


WORK = {
    "compile": lambda n: compiled(n)(1).item(),
    "to_sympy": lambda n: symnet.compile("x*gamma(k)*erfi(k)", parameters={"k": n / 3}).to_sympy(),
    "verify": lambda n: symnet.verify(symnet.compile(f"erf(x/{n})"), {"x": (1, 2)}, samples=8, beyond=False).ok,
    "explain": lambda n: str(symnet.explain(symnet.compile("erf(x) - gamma(x)"), {"x": n / 3})),
}


@pytest.mark.parametrize("task", WORK)
def test_threads_leave_the_precision_of_mpmath_alone(task):
    interval = sys.getswitchinterval()
    sp.core.cache.clear_cache()
    with mpmath.workprec(77):
        sys.setswitchinterval(1e-5)
        try:
            with ThreadPoolExecutor(4) as pool:
                results = list(pool.map(WORK[task], range(2, 22)))
        finally:
            sys.setswitchinterval(interval)
        assert mpmath.mp.prec == 77
        assert results == list(map(WORK[task], range(2, 22)))
