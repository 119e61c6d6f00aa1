"""Simulated ratings, and a model that predicts them."""

import numpy as np
import torch
import torch.nn as nn


class Ratings(torch.utils.data.Dataset):
    def __init__(self, users, items, ratings):
        self.users = torch.as_tensor(users, dtype=torch.long)
        self.items = torch.as_tensor(items, dtype=torch.long)
        self.ratings = torch.as_tensor(ratings, dtype=torch.float32)

    def __len__(self):
        return len(self.ratings)

    def __getitem__(self, i):
        return {"user": self.users[i], "item": self.items[i], "rating": self.ratings[i]}


def load_ratings(options, seed):
    """Draw ratings of one to five stars from a low-rank table of tastes, and split them in two."""
    state = np.random.RandomState(seed)
    tastes = state.randn(options["users"], options["rank"])
    traits = state.randn(options["items"], options["rank"])
    quality = 0.6 * state.randn(options["items"])
    cells = state.choice(options["users"] * options["items"], options["ratings"], replace=False)
    users, items = np.divmod(cells, options["items"])
    affinity = (tastes[users] * traits[items]).mean(axis=1)
    stars = np.clip(np.round(3 + quality[items] + affinity + 0.3 * state.randn(len(cells))), 1, 5)
    cut = int(len(cells) * options["holdout"])
    return Ratings(users[cut:], items[cut:], stars[cut:]), Ratings(users[:cut], items[:cut], stars[:cut])


class RatingModel(nn.Module):
    """The prediction is the sum of a dot product, two biases and a small network."""

    def __init__(self, users, items, factors, hidden, dropout):
        super().__init__()
        self.user_factors = nn.Embedding(users, factors)
        self.item_factors = nn.Embedding(items, factors)
        self.user_bias = nn.Embedding(users, 1)
        self.item_bias = nn.Embedding(items, 1)
        layers = []
        width = 2 * factors
        for size in hidden:
            layers += [nn.Linear(width, size), nn.ReLU(), nn.Dropout(dropout)]
            width = size
        self.tower = nn.Sequential(*layers, nn.Linear(width, 1))
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.normal_(self.user_factors.weight, std=0.1)
        nn.init.normal_(self.item_factors.weight, std=0.1)
        nn.init.zeros_(self.user_bias.weight)
        nn.init.zeros_(self.item_bias.weight)
        nn.init.constant_(self.tower[-1].bias, 3.0)

    def forward(self, users, items):
        u = self.user_factors(users)
        v = self.item_factors(items)
        offset = self.tower(torch.cat([u, v], dim=1)) + self.user_bias(users) + self.item_bias(items)
        return (u * v).sum(dim=1) + offset.squeeze(1)
