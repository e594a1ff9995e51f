"""The paper's Figures 2 and 4, drawn from the layers themselves."""

import torch
from torch import Tensor

from benchmarks.paper.pictures import picture
from benchmarks.paper.report import Section
from benchmarks.paper.study import Study
from symnet.trained_ops.layers import GNAC, GNALU, NAC, NALU, Layer

KINDS: dict[str, type[Layer]] = {"NAC": NAC, "G-NAC": GNAC, "NALU": NALU, "G-NALU": GNALU}
NALU_INPUT = 2.0


def surface(kind: type[Layer], w_hat: Tensor, m_hat: Tensor) -> Tensor:
    """A NAC's weight, or a NALU's output for `NALU_INPUT` with its gate half open, at each pair of raw weights."""
    raw = {"W_hat": w_hat.reshape(-1, 1), "M_hat": m_hat.reshape(-1, 1)}
    if not issubclass(kind, NALU):
        return kind.from_raw(raw).W.view_as(w_hat)
    output: Tensor = kind.from_raw({**raw, "G": torch.zeros(w_hat.numel(), 1)})(torch.tensor([NALU_INPUT]))
    return output.view_as(w_hat)


def run(study: Study) -> Section:
    """Draw the four surfaces."""
    w_hat, m_hat = torch.meshgrid(*[torch.linspace(-10, 10, 41)] * 2, indexing="ij")
    with picture(study, "surfaces", (10, 2.8)) as figure:
        panels = figure.subplots(1, len(KINDS), subplot_kw={"projection": "3d"})
        for axes, (name, kind) in zip(panels, KINDS.items(), strict=True):
            heights = surface(kind, w_hat, m_hat).numpy()
            axes.plot_surface(w_hat.numpy(), m_hat.numpy(), heights, cmap="coolwarm", linewidth=0, antialiased=False)
            axes.set(xlabel="Ŵ", ylabel="M̂")
            axes.set_title(f"{name}: {'output' if issubclass(kind, NALU) else 'W'}", y=0.9)
            axes.view_init(25, -130)
            axes.set_box_aspect(None, zoom=0.85)
            axes.locator_params(nbins=3)
    text = f"""\
## Figures 2 and 4: the weight surfaces

![The weight of a NAC and the output of a NALU, in both bases](images/paper-surfaces.png)

The NACs show W = tanh(Ŵ)·σ(M̂). The NALUs show a layer's output for x = {NALU_INPUT:g} with G = 0, since the paper does
not say what its NALU surfaces plot. Each golden surface is its base-e neighbour with both axes stretched by
1 / ln φ = 2.08."""
    return Section(text)
