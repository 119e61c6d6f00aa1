"""Toy datasets in the plane."""

import numpy as np
import torch
from torch.utils.data import Dataset, random_split


class PointDataset(Dataset):
    def __init__(self, radius, angle, labels):
        points = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)
        self.points = points.astype(np.float32)
        self.labels = labels.astype(np.int64)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return torch.from_numpy(self.points[index]), int(self.labels[index])


class Spirals(PointDataset):
    """Each class is one arm of a spiral."""

    def __init__(self, samples, classes, noise, rng):
        labels = np.arange(samples) % classes
        radius = rng.uniform(0.2, 2.0, samples)
        angle = 2 * np.pi * labels / classes + 1.5 * radius + rng.normal(0, noise, samples)
        super().__init__(radius, angle, labels)


class Ring(PointDataset):
    """These points lie outside the spirals, and belong to no class."""

    def __init__(self, samples, rng):
        radius = rng.uniform(4.0, 5.0, samples)
        angle = rng.uniform(0, 2 * np.pi, samples)
        super().__init__(radius, angle, np.full(samples, -1))


def make_splits(samples, classes, noise, seed):
    rng = np.random.default_rng(seed)
    spirals = Spirals(samples, classes, noise, rng)
    held_out = samples // 5
    generator = torch.Generator().manual_seed(seed)
    train_set, val_set = random_split(spirals, [samples - held_out, held_out], generator)
    return train_set, val_set, Ring(held_out, rng)
