"""From the formula and the data that `fit` is given to a module and its samples."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import sympy

from symnet.compiler.frontend.leaves import listing
from symnet.compiler.frontend.naming import name_of
from symnet.errors import SymnetTypeError, SymnetValueError, UnsupportedError
from symnet.fitting.experiments import Call, Experiment, experiments_in
from symnet.fitting.formula import module_for
from symnet.fitting.joining import Joined
from symnet.fitting.measurement_errors import (
    DISPERSION,
    Names,
    Outputs,
    names_given,
    with_errors,
)
from symnet.fitting.model import Model
from symnet.fitting.noise_model import NoiseFormula
from symnet.fitting.samples import NumericColumns, Samples, check_measured, read_samples
from symnet.module import Net
from symnet.statistics.likelihoods import COUNT_LOSSES

# With priors and no sigma, the noise is the product of a level that is fitted and of what the weights say.
_LEVEL, _RELATIVE_SIGMA = sympy.Symbol("noise", real=True), sympy.Symbol("the relative sigma")


class Reading(NamedTuple):
    net: Net
    samples: Samples
    # The table with the columns that `by` names.
    groups: NumericColumns
    # By name, with None for a start that is to be found.
    start: dict[str, Any]
    # Whether other fits share the module.
    is_kept: bool
    # The fixed values of the module's own parameters.
    fixed: Mapping[str, Any] = {}
    # The name of the parameter for the level of the noise, if priors have called for one.
    level_of_noise: tuple[str, ...] = ()


def read_call(net: Any, data: Any, target: Any, call: Call) -> Reading:
    experiments = _experiments(net, data, target, call)
    # The parameters that `fit` adds may have a start or a fixed value too.
    added = {DISPERSION.name} if call.loss == "negative_binomial" else {_LEVEL.name} if call.has_priors else set()
    found = _read_experiments(experiments, call, added) if experiments else _read_table(net, data, target, call, added)
    samples = found.samples
    if call.loss == "negative_binomial":
        samples = dataclasses.replace(samples, noise=_new_symbol(DISPERSION, found.net))
    elif call.has_priors and call.loss not in COUNT_LOSSES and samples.sigma is None and samples.noise is None:
        samples = _with_level_of_noise(samples, call.loss, found.net)
        found = found._replace(level_of_noise=(_new_symbol(_LEVEL, found.net).name,))
    params, of_noise = found.net.params, set(map(name_of, () if samples.noise is None else samples.noise.free_symbols))
    if absent := [name for name in call.fixed if name not in params and name not in of_noise]:
        known = listing(list(params)) or "nothing"
        raise SymnetValueError(f"fixed names {absent[0]!r}, which is not a parameter. Choose from: {known}")
    start = found.start | {name: value for name, value in call.start.items() if name not in {*params, *call.fixed}}
    fixed = {name: value for name, value in call.fixed.items() if name in params}
    return found._replace(samples=samples, start=start, fixed=fixed)


def _experiments(net: Any, data: Any, target: Any, call: Call) -> dict[Any, Experiment]:
    """A long table, or one with doses, is an experiment without a name."""
    if experiments := experiments_in(net):
        if data is not None or target is not None:
            raise SymnetTypeError("experiments bring their own data and targets. Give start and other options by name")
        if len(experiments) > 1 and call.noise.covariance is not None:
            raise UnsupportedError("experiments are independent of each other. Give each Experiment its own covariance")
        return {None: net} if isinstance(net, Experiment) else experiments
    if data is None or target is None:
        raise SymnetTypeError("fit needs a formula, the data and the target, or else a list of experiments")
    return {} if call.output is None and call.doses is None else {None: Experiment(net, data, target)}


def _read_experiments(experiments: Mapping[Any, Experiment], call: Call, added: set[str]) -> Reading:
    joined = Joined(experiments, call)
    columns, elsewhere = NumericColumns(joined.table), added | joined.noise_names
    net, start, is_kept = module_for(joined.formula, columns, [], call.start, call.fixed, call.functions, elsewhere)
    return Reading(net, joined.samples(net.compiled.formula.inputs), joined.groups, start, is_kept)


def _read_table(net: Any, data: Any, target: Any, call: Call, added: set[str]) -> Reading:
    call.noise.check(call.loss)
    columns, start, is_kept = NumericColumns(data, finite=not call.by), dict(call.start), False
    used, of_noise = [*names_given(target), *call.noise.columns_named(), *call.by], call.noise.names_read(columns)
    if not isinstance(net, Net):
        net, start, is_kept = module_for(
            net, columns, [*used, *of_noise], start, call.fixed, call.functions, added | of_noise
        )
    formula = net.compiled.formula
    target, successes = columns.as_outcomes(target) if call.loss == "binomial" else (target, ())
    samples = read_samples(formula, columns, target, may_have_gaps=len(formula.graph.outputs) > 1)
    if len(formula.graph.outputs) > 1:
        check_measured(formula.inputs, columns, samples)
    in_use = {*(name_of(name) for name in used if name in columns), *(slot.name for slot in formula.inputs)}
    names = Names({*call.declared, *net.params}, in_use, {})
    samples = with_errors(samples, call.noise, call.loss, columns, formula.inputs, Outputs(formula.layout), names)
    samples.check_units()
    return Reading(net, dataclasses.replace(samples, successes=successes), columns, start, is_kept)


def _new_symbol(symbol: sympy.Symbol, net: Net) -> sympy.Symbol:
    """A parameter that `fit` adds, with underscores if the formula has that name."""
    taken, name = {*net.params, *(slot.name for slot in net.compiled.formula.inputs)}, symbol.name
    while name in taken:
        name += "_"
    return sympy.Symbol(name, **symbol.assumptions0)


def _with_level_of_noise(samples: Samples, loss: str, net: Net) -> Samples:
    """A prior is weighed against the noise, whose level is fitted if it is not known."""
    if loss != "linear" or np.iscomplexobj(samples.target) or net.domain == "complex":
        raise SymnetValueError("priors are weighed against the target's errors. Give sigma too")
    weights = np.ones(samples.target.shape) if samples.weights is None else samples.weights
    return dataclasses.replace(
        samples,
        weights=np.sign(weights),
        noise=_new_symbol(_LEVEL, net) * _RELATIVE_SIGMA,
        covariates={_RELATIVE_SIGMA.name: np.where(weights == 0, 1, weights) ** -0.5},
    )


def noise_formula(
    samples: Samples, model: Model, fixed: Mapping[str, Any], loss: str, sigma: Any
) -> NoiseFormula | None:
    if samples.noise is None:
        return None
    text = f"sigma ({sigma})" if isinstance(sigma, str | sympy.Expr) else "the formula for sigma"
    text = "the dispersion" if loss == "negative_binomial" else text
    return NoiseFormula(samples.noise, text, list(samples.covariates), model.unknowns, fixed)
