"""The speaker encoder and its training loss."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class TimeDelayBlock(nn.Module):
    def __init__(self, channels: int, dilation: int):
        super().__init__()
        self.conv = nn.Conv1d(channels, channels, 3, padding=dilation, dilation=dilation)
        self.norm = nn.GroupNorm(4, channels)

    def forward(self, x: Tensor) -> Tensor:
        return x + F.relu(self.norm(self.conv(x)))


class AttentivePooling(nn.Module):
    """This layer returns the weighted mean and deviation over time."""

    def __init__(self, channels: int):
        super().__init__()
        self.score = nn.Sequential(
            nn.Conv1d(channels, channels // 2, 1),
            nn.Tanh(),
            nn.Conv1d(channels // 2, channels, 1, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        weights = self.score(x).softmax(dim=2)
        mean = (weights * x).sum(dim=2)
        variance = (weights * x.square()).sum(dim=2) - mean.square()
        return torch.cat([mean, variance.clamp(min=1e-5).sqrt()], dim=1)


class SpeakerEncoder(nn.Module):
    def __init__(self, num_bands: int, channels: int, embedding_dim: int):
        super().__init__()
        self.stem = nn.Conv1d(num_bands, channels, 5, padding=2)
        self.blocks = nn.Sequential(*(TimeDelayBlock(channels, dilation) for dilation in (1, 2, 3)))
        self.pool = AttentivePooling(channels)
        self.project = nn.Linear(2 * channels, embedding_dim)

    def forward(self, clips: Tensor) -> Tensor:
        x = self.blocks(F.relu(self.stem(clips)))
        return F.normalize(self.project(self.pool(x)), dim=1)


class AdditiveMarginLoss(nn.Module):
    """This is a softmax over cosines, with a margin taken from the true class."""

    def __init__(self, embedding_dim: int, num_classes: int, margin: float, scale: float):
        super().__init__()
        self.margin = margin
        self.scale = scale
        self.centers = nn.Parameter(torch.empty(num_classes, embedding_dim))
        nn.init.xavier_uniform_(self.centers)

    def forward(self, embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        cosines = F.linear(embeddings, F.normalize(self.centers, dim=1))
        margins = self.margin * F.one_hot(labels, cosines.size(1))
        loss = F.cross_entropy(self.scale * (cosines - margins), labels)
        accuracy = (cosines.argmax(dim=1) == labels).float().mean()
        return loss, accuracy
