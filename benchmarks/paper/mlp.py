"""Ordinary multilayer perceptrons, a seed to a row, as baselines."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from symnet.trained_ops.training.paper_batch import Recipe, optimise
from symnet.trained_ops.training.paper_tasks import Seeds


@dataclass(frozen=True)
class Perceptrons:
    """Layers of the given widths, with biases, and `activation` between them."""

    widths: tuple[int, ...]
    activation: Callable[[Tensor], Tensor]

    def __call__(self, weights: Tensor, x: Tensor) -> Tensor:
        """Evaluate `(seeds, features, samples)`."""
        shapes = [(outputs, inputs + 1) for inputs, outputs in itertools.pairwise(self.widths)]
        layers = weights.to(x.dtype).split([math.prod(shape) for shape in shapes], 1)
        for depth, (layer, shape) in enumerate(zip(layers, shapes, strict=True)):
            matrix = layer.unflatten(1, shape)
            x = torch.baddbmm(matrix[..., -1:], matrix[..., :-1], self.activation(x) if depth else x)
        return x

    def train(self, seeds: Seeds, x: Tensor, target: Tensor, recipe: Recipe) -> Tensor:
        """Weights trained from Keras's start: Glorot-uniform matrices and zero biases."""
        layers = []
        for depth, (inputs, outputs) in enumerate(itertools.pairwise(self.widths)):
            matrix = (2 * seeds.uniform(f"layer {depth}", outputs, inputs) - 1) * math.sqrt(6 / (inputs + outputs))
            layers.append(torch.nn.functional.pad(matrix, (0, 1)).flatten(1))
        weights = torch.cat(layers, 1).float().requires_grad_()

        def gradient(x: Tensor, target: Tensor) -> Tensor:
            return torch.autograd.grad((self(weights, x) - target).square().mean(2).sum(), weights)[0]

        optimise(weights, gradient, x.float(), target.float(), recipe)
        return weights.detach()
