"""The paper's f(x): its value, its gradient, and its error far outside the range that the units were trained on."""

import tempfile

import sympy as sp
import torch

import symnet
from symnet.trained_ops.library import save_library, untrained_library

FORMULA = "a + b/c*sqrt(d) - e + f^2"
POINT = {"a": 1, "b": -6, "c": 4, "d": 9, "e": 2, "f": -7}


def main() -> None:
    net = symnet.compile(FORMULA)
    print(net)
    inputs = {name: torch.tensor(value, dtype=torch.float64, requires_grad=True) for name, value in POINT.items()}
    result = net(inputs)
    result.backward()
    print(f"\nAt {', '.join(f'{name} = {value}' for name, value in POINT.items())}:\n  value     {result.item()}")
    print("  gradient ", ", ".join(f"d/d{name} = {value.grad:g}" for name, value in inputs.items()))

    with tempfile.TemporaryDirectory() as folder:
        save_library(untrained_library(seed=0), folder)
        untrained = symnet.compile(FORMULA, ops=folder)
    print("\nThe units were trained on [-10, 10]. Largest relative error against SymPy, over 100 random points:")
    print(f"  {'inputs up to':<14}{'untrained units':>18}{'shipped units':>16}")
    generator, expr = torch.Generator().manual_seed(0), net.to_sympy()
    for reach in (1e1, 1e2, 1e6, 1e100):
        columns = (2 * torch.rand(6, 100, dtype=torch.float64, generator=generator) - 1) * reach
        columns[3].abs_()
        points = [dict(zip(net.inputs, map(sp.Rational, row), strict=True)) for row in columns.T.tolist()]
        exact = [expr.evalf(30, subs=point) for point in points]
        errors = [
            max(float(abs(value / truth - 1)) for value, truth in zip(module(*columns).tolist(), exact, strict=True))
            for module in (untrained, net)
        ]
        print(f"  {f'±{reach:g}':<14}{errors[0]:>18.1e}{errors[1]:>16.1e}")


if __name__ == "__main__":
    main()
