"""Small grey images of geometric shapes, and tools to look at them."""

import random

import torch
from torch.utils.data import Dataset

IMAGE_SIZE = 16


def disc(dx, dy, radius):
    return dx**2 + dy**2 <= radius**2


def square(dx, dy, radius):
    return torch.maximum(dx.abs(), dy.abs()) <= radius


def diamond(dx, dy, radius):
    return dx.abs() + dy.abs() <= radius


class ShapesDataset(Dataset):
    """Each image is drawn on demand from its index. The pixels lie between -1 and 1."""

    painters = (disc, square, diamond)

    def __init__(self, length, seed=0):
        self.length = length
        self.seed = seed
        axis = torch.arange(IMAGE_SIZE, dtype=torch.float32)
        self.ys, self.xs = torch.meshgrid(axis, axis, indexing="ij")

    def __len__(self):
        return self.length

    def __getitem__(self, idx):
        rng = random.Random(self.seed * self.length + idx)
        radius = rng.uniform(2.0, 5.0)
        x = rng.uniform(radius, IMAGE_SIZE - 1 - radius)
        y = rng.uniform(radius, IMAGE_SIZE - 1 - radius)
        mask = rng.choice(self.painters)(self.xs - x, self.ys - y, radius)
        brightness = rng.uniform(0.6, 1.0)
        return (2 * brightness * mask.float() - 1).unsqueeze(0)


def moment_distance(real, fake):
    """Compare the means and deviations of the pixels. Lower is better."""
    means = (real.mean(0) - fake.mean(0)).square().mean()
    deviations = (real.std(0) - fake.std(0)).square().mean()
    return (means + deviations).item()


def save_grid(images, path, columns=4):
    """Write the images side by side as a binary PGM file."""
    rows = [torch.cat(list(row[:, 0]), dim=1) for row in images.split(columns)]
    grid = ((torch.cat(rows).clamp(-1, 1) + 1) * 127.5).to(torch.uint8)
    height, width = grid.shape
    with open(path, "wb") as out:
        out.write(f"P5 {width} {height} 255\n".encode())
        out.write(bytes(grid.flatten().tolist()))
