"""The picture of a fit and its residuals."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from symnet.compiler.ir.formula import Formula
from symnet.errors import SymnetValueError, import_extra
from symnet.fitting.samples import Array, Samples
from symnet.trained_ops.files import replacing

_MOST_PANELS = 6


def plot_fit(formula: Formula, samples: Samples, predicted: Array, path: str | os.PathLike[str] | None) -> Any:
    """Against the input if only one varies, and otherwise against the formula's value."""
    target = samples.target
    titles = [f"output {number}" if target.shape[1] > 1 else "" for number in range(target.shape[1])]
    if np.iscomplexobj(predicted):
        target, predicted = (np.ascontiguousarray(table, complex).view(float) for table in (target, predicted))
        titles = [f"{title} {part} part".strip() for title in titles for part in ("real", "imaginary")]
    varying = [(slot.name, x) for slot, x in zip(formula.inputs, samples.inputs, strict=True) if x.ndim]
    has_axis = len(varying) == 1 and varying[0][1].numel() == len(target) and not varying[0][1].is_complex()
    count = min(len(titles), _MOST_PANELS)

    figure = import_extra("matplotlib.figure", "plot").Figure(figsize=(1.5 + 4 * count, 4.5), layout="constrained")
    axes = figure.subplots(2, count, sharex="col", squeeze=False, height_ratios=(3, 1))
    for (upper, lower), title, measured, fitted in zip(axes.T, titles, target.T, predicted.T, strict=False):
        x = varying[0][1].numpy().ravel() if has_axis else fitted
        order = np.argsort(x)
        upper.plot(x, measured, ".", label="data")
        upper.plot(x[order], fitted[order], label="formula")
        upper.set(title=title, ylabel="target")
        upper.legend(frameon=False)
        lower.axhline(0, color="C1")
        lower.plot(x, measured - fitted, ".")
        lower.set_ylabel("residual")
        lower.set_xlabel(varying[0][0] if has_axis else "formula", parse_math=False)
    if path is not None:
        kind = Path(path).suffix[1:].lower() or "png"
        if kind not in figure.canvas.get_supported_filetypes():
            raise SymnetValueError(f"a plot cannot be saved as {kind!r}. End the name in .png, .svg or .pdf")
        with replacing(Path(path)) as temporary:
            figure.savefig(temporary, format=kind)
    return figure
