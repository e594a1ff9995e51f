"""Small PNG files for the page."""

import contextlib
import io
from collections.abc import Iterator

from matplotlib.figure import Figure
from PIL import Image

from benchmarks.paper.study import Study
from symnet.trained_ops.files import replacing


@contextlib.contextmanager
def picture(study: Study, name: str, inches: tuple[float, float]) -> Iterator[Figure]:
    """A figure to draw on, saved in the study's folder with a palette, which makes it a third of the size."""
    figure = Figure(figsize=inches, dpi=100, layout="constrained")
    yield figure
    drawn = io.BytesIO()
    figure.savefig(drawn, format="png")
    with replacing(study.folder / f"paper-{name}.png") as scratch:
        Image.open(drawn).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE).save(scratch, optimize=True)
