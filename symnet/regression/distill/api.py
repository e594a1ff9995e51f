"""`symnet.distill`."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from symnet.compiler.frontend.naming import head
from symnet.errors import SymnetTypeError
from symnet.regression.api import discover, read_options
from symnet.regression.distill.discoveries import Discoveries
from symnet.regression.distill.objective import Objective, takes
from symnet.regression.distill.protection import evaluating
from symnet.regression.distill.results import (
    Distillation,
    advice,
    as_tuned,
    for_the_model,
    found_formula,
    reworded,
    with_choice,
    with_rivals,
)
from symnet.regression.distill.samples import Model, Samples, given_samples, recorded_samples
from symnet.regression.distill.tuning import Tuner, candidates
from symnet.regression.results import DiscoveryResult
from symnet.regression.running import Budget
from symnet.regression.stages import Options

# With a loss: the shares of the time at which the search ends, and the first tuning.
_SEARCH_SHARE, _FIRST_TUNING_SHARE = 0.45, 0.8


def distill(model: Model, inputs: Any = None, *_: Any, loss: Any = None, names: Any = None, **options: Any) -> Any:
    """Turn a trained model back into a formula, whose `.net` can take the model's place and train on.

    The formula is the law that the model has learned, and not a longer one that follows the model's own error too. A
    compiled formula, such as one with `trainable="units"`, is read from its weights, which are rounded and pruned.
    The model, and every module that `loss` calls, runs in evaluation mode and is left unchanged. Ctrl-C returns the
    best formula so far.

    Args:
        model: A torch module or a function. It maps each row of its inputs to one or a few outputs.
        inputs: Sample inputs like those that the model was trained on: a tensor, an array or a DataFrame of shape
            `(rows, n)`, or a tuple with a tensor for each argument. For a module inside a larger model, it may be a
            function that runs that model, and the module's inputs are then recorded. By default, `loss` is run.
        loss: `loss(net)` gives a scalar tensor: your training objective, with `net` in the model's place. The numbers
            of each short formula are tuned by it, and it decides between them. If it takes no argument, every call
            of the model goes to the formula while it runs.
        names: Names for the inputs, in place of `x0`, `x1`, ... A compiled formula keeps its own.
        **options: Those of `discover`, such as `max_time`, `functions`, `form` and `constraints`, in which the output
            is called `y`. Several outputs share the time and the evaluations.

    Returns:
        A `DiscoveryResult`, whose status is "exact", "approximate" or "constant". For several outputs, a
        `Distillation`, which holds one for each.

    >>> import symnet, torch
    >>> x = 1 + torch.rand(200, 2, generator=torch.Generator().manual_seed(0))
    >>> result = symnet.distill(lambda x: x[:, :1] / (1 + x[:, 1:] ** 2), x)
    >>> result
    y = x0/(x1**2 + 1)
    exact: it matches the model to rounding error
    >>> result.net(x).shape
    torch.Size([200, 1])
    """
    if not callable(model):
        remedy = ". Load a state dict into its module first" * isinstance(model, Mapping)
        raise SymnetTypeError(f"distill needs a torch module or a function, not {head(model)}{remedy}")
    if _:
        raise SymnetTypeError(
            "distill takes a model and its inputs, and no targets. To tune the formula to targets, give "
            "loss=lambda net: mse(net(x), y). For a model of several arguments, give the inputs as one tuple"
        )
    shared = _read_options(options)
    objective = None if loss is None else Objective(loss, model, shared.seed)
    with torch.inference_mode(False), evaluating(model), np.errstate(all="ignore"):
        samples = _samples(model, inputs, objective, names)
        discoveries, budget = Discoveries(model, samples, shared, options), shared.budget.share(1)
        tuner = objective and Tuner(objective, samples, progress=shared.progress)
        budget.seconds *= _SEARCH_SHARE if tuner else 1
        results = discoveries.within(budget)
        if discoveries.is_read:
            results = [reworded(each, "approximate: with its weights rounded and pruned") for each in results]
        if tuner and results[-1].stopped != "interrupted":
            results = _tuned(results, tuner, discoveries, shared.budget)
        elif not discoveries.has_form:
            results = [
                with_rivals(each, error, is_searched=not discoveries.is_read)
                for each, error in zip(results, discoveries.errors, strict=True)
            ]
        for k, error in enumerate(discoveries.errors):
            signature = samples.signature if len(results) == 1 else samples.signature.of_one_output(k)
            results[k] = for_the_model(results[k], signature, error, advice(samples, k))
    return results[0] if len(results) == 1 else Distillation(results, samples.signature)


def _tuned(
    results: list[DiscoveryResult], tuner: Tuner, discoveries: Discoveries, budget: Budget
) -> list[DiscoveryResult]:
    """Tuned formulas are nearer to the law than the model was, so a second search works on their values."""
    exprs, loss = tuner.choose([candidates(each) for each in results], budget.share(_FIRST_TUNING_SHARE))
    is_changed = any(expr != each.expr for expr, each in zip(exprs, results, strict=True))
    tuned = [exprs] if discoveries.has_form else tuner.closest()
    again = discoveries.again(tuned, results, budget) if is_changed and not tuner.is_interrupted else []
    is_interrupted = tuner.is_interrupted or any(each.stopped == "interrupted" for each in again)
    if discoveries.has_form:
        # Tuning knows nothing of the form and the constraints, so only what a search has found will do.
        results = [with_choice(results[0], again[0], [])] if again else results
        loss = tuner.loss_of(results[0].expr)
    else:
        if again and not is_interrupted:
            exprs, loss = tuner.choose([candidates(each) for each in again], budget)
        results = [
            with_choice(each, found_formula(each, exprs[k]), [found_formula(each, *rival) for rival in tuner.rivals(k)])
            for k, each in enumerate(results)
        ]
    if is_interrupted or tuner.is_interrupted:
        results = [replace(each, stopped="interrupted") for each in results]
    return [as_tuned(each, discoveries.errors[0], loss, tuner.model_loss) for each in results]


def _read_options(given: Mapping[str, Any]) -> Options:
    parameters = inspect.signature(discover).parameters
    defaults = {name: each.default for name, each in parameters.items() if each.kind is each.KEYWORD_ONLY}
    known = [name for name in defaults if name not in ("time", "inputs", "loss", "by")]
    if unknown := [name for name in given if name not in known]:
        raise SymnetTypeError(f"distill has no option {unknown[0]!r}. It takes loss, names, {', '.join(known)}")
    # A model makes no gross errors, so a row that is far from the formula shows a fault of the formula.
    values = defaults | {"outliers": False} | dict(given)
    shared = ("functions", "max_size", "outliers", "max_time", "max_evaluations", "seed", "n_jobs", "progress")
    return read_options(**{name: values[name] for name in shared})._replace(label="distill")


def _samples(model: Model, inputs: Any, objective: Objective | None, names: Any) -> Samples:
    if inputs is None and objective:
        return recorded_samples(model, objective, names)
    if inputs is None:
        raise SymnetTypeError("distill needs sample inputs of shape (rows, n), or a loss that calls the model")
    if not callable(inputs):
        return given_samples(model, inputs, names)
    if not takes(inputs, 0) or not isinstance(model, torch.nn.Module):
        raise SymnetTypeError(
            "to record its inputs, the model must be a torch module, and inputs a function with no arguments that "
            "calls it, such as lambda: whole_model(x)"
        )
    return recorded_samples(model, lambda _: inputs(), names)
