import numpy as np
import torch
from torch.utils.data import Dataset


def simulate_load(days, seed):
    """Return the hours, and the load of a small town in megawatts."""
    rng = np.random.default_rng(seed)
    hours = np.arange(24 * days)
    clock = hours % 24

    # People use the most power at breakfast and in the evening, and less at the weekend.
    morning = 8 * np.exp(-((clock - 8) ** 2) / 6)
    evening = 14 * np.exp(-((clock - 19) ** 2) / 10)
    weekend = np.where(is_weekend(hours), 0.85, 1.0)

    # The weather drifts slowly.
    weather = np.zeros(len(hours))
    for t in range(1, len(hours)):
        weather[t] = 0.95 * weather[t - 1] + rng.normal(0, 0.4)

    return hours, (30 + morning + evening) * weekend + weather


def is_weekend(hours):
    return (hours // 24) % 7 >= 5


def calendar_features(hours):
    angle = 2 * np.pi * (hours % 24) / 24
    return np.stack([np.sin(angle), np.cos(angle), is_weekend(hours)], axis=1)


class Scaler:
    def __init__(self):
        self.mean = 0.0
        self.std = 1.0

    def fit(self, values):
        self.mean = float(values.mean())
        self.std = float(values.std()) or 1.0
        return self

    def transform(self, values):
        return (values - self.mean) / self.std

    def inverse(self, values):
        return values * self.std + self.mean

    def state_dict(self):
        return {"mean": self.mean, "std": self.std}


class LoadWindows(Dataset):
    """An item holds the past, the calendar of the hours to predict, and their true load."""

    def __init__(self, hours, load, history, horizon):
        self.load = torch.tensor(load, dtype=torch.float32)
        self.calendar = torch.tensor(calendar_features(hours), dtype=torch.float32)
        self.history = history
        self.horizon = horizon

    def __len__(self):
        return len(self.load) - self.history - self.horizon + 1

    def __getitem__(self, start):
        now = start + self.history
        end = now + self.horizon
        past = torch.cat([self.load[start:now, None], self.calendar[start:now]], dim=1)
        return past, self.calendar[now:end], self.load[now:end]
