"""A residual network that roughly preserves distances, with a random-feature output layer."""

import math

import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm


class ResidualLayer(nn.Module):
    def __init__(self, width, dropout, bound=0.95):
        super().__init__()
        self.linear = spectral_norm(nn.Linear(width, width))
        self.dropout = nn.Dropout(dropout)
        self.bound = bound

    def forward(self, x):
        return x + self.dropout(torch.relu(self.bound * self.linear(x)))


class RandomFourierFeatures(nn.Module):
    """These fixed features approximate a Gaussian kernel."""

    def __init__(self, width, features, length_scale=2.0):
        super().__init__()
        self.register_buffer("directions", torch.randn(width, features) / length_scale)
        self.register_buffer("phases", 2 * math.pi * torch.rand(features))
        self.gain = math.sqrt(2 / features)

    def forward(self, x):
        return self.gain * torch.cos(x @ self.directions + self.phases)


class DistanceAwareClassifier(nn.Module):
    """The predictions of this classifier fade towards uniform away from the training data.

    Args:
        hidden: This is the width of the residual layers.
        depth: This is the number of residual layers.
        features: This is the number of random features.
        classes: This is the number of outputs.
        dropout: This is the dropout rate in each residual layer.
    """

    def __init__(self, hidden, depth, features, classes, dropout):
        super().__init__()
        self.embed = nn.Linear(2, hidden)
        self.layers = nn.ModuleList(ResidualLayer(hidden, dropout) for _ in range(depth))
        self.kernel = RandomFourierFeatures(hidden, features)
        self.output = nn.Linear(features, classes, bias=False)

    def forward(self, points):
        x = self.embed(points)
        for layer in self.layers:
            x = layer(x)
        return self.output(self.kernel(x))


def build_model(args):
    return DistanceAwareClassifier(args.hidden, args.depth, args.features, args.classes, args.dropout)
