"""Compile SymPy formulas into differentiable PyTorch modules of pretrained arithmetic units."""

import importlib
from typing import TYPE_CHECKING, Any

from symnet.errors import SymnetError

if TYPE_CHECKING:
    from symnet import formulas, nn
    from symnet.api import compile, to_dag
    from symnet.c_export import to_c
    from symnet.fitting.api import fit
    from symnet.fitting.comparison import compare
    from symnet.fitting.doses import Doses
    from symnet.fitting.experiments import Experiment
    from symnet.inspection.draw.graphviz import draw
    from symnet.inspection.explain.analysis import explain
    from symnet.inspection.verify.check import verify
    from symnet.polynomial.solver import real_roots, roots
    from symnet.regression.api import discover
    from symnet.regression.distill.api import distill
    from symnet.regression.estimators import SymbolicClassifier as SymbolicClassifier
    from symnet.regression.estimators import SymbolicRegressor as SymbolicRegressor
    from symnet.regression.repair.api import repair
    from symnet.solvers.equations import implicit
    from symnet.solvers.failures import why_nan
    from symnet.solvers.initial_value import ode
    from symnet.solvers.interpolation import interpolant
    from symnet.solvers.stochastic import sde
    from symnet.storage import load, save
    from symnet.trained_ops.training.new_operator import train_op
    from symnet.uncertainty.propagation import propagate

__version__ = "0.1.0"
__all__ = [
    "Doses",
    "Experiment",
    "SymnetError",
    "compare",
    "compile",
    "discover",
    "distill",
    "draw",
    "explain",
    "fit",
    "formulas",
    "implicit",
    "interpolant",
    "load",
    "nn",
    "ode",
    "propagate",
    "real_roots",
    "repair",
    "roots",
    "save",
    "sde",
    "to_c",
    "to_dag",
    "train_op",
    "verify",
    "why_nan",
]

# Exports load on first use, so that `symnet --help` does not wait for torch.
_HOMES = {
    # Not in `__all__`: `from symnet import *` must work without scikit-learn.
    "SymbolicClassifier": "regression.estimators",
    "SymbolicRegressor": "regression.estimators",
    "Doses": "fitting.doses",
    "Experiment": "fitting.experiments",
    "compare": "fitting.comparison",
    "compile": "api",
    "discover": "regression.api",
    "distill": "regression.distill.api",
    "draw": "inspection.draw.graphviz",
    "explain": "inspection.explain.analysis",
    "fit": "fitting.api",
    "implicit": "solvers.equations",
    "interpolant": "solvers.interpolation",
    "load": "storage",
    "ode": "solvers.initial_value",
    "propagate": "uncertainty.propagation",
    "real_roots": "polynomial.solver",
    "repair": "regression.repair.api",
    "roots": "polynomial.solver",
    "save": "storage",
    "sde": "solvers.stochastic",
    "to_c": "c_export",
    "to_dag": "api",
    "train_op": "trained_ops.training.new_operator",
    "verify": "inspection.verify.check",
    "why_nan": "solvers.failures",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        globals()[name] = getattr(importlib.import_module(f"symnet.{_HOMES[name]}"), name)
        return globals()[name]
    if name in __all__:
        return importlib.import_module(f"symnet.{name}")
    raise AttributeError(f"module 'symnet' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *_HOMES, "__version__"})
