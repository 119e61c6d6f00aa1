"""Helpers for logging, metrics and checkpoints."""

import logging
import os
import random

import numpy as np
import torch
import torch.distributed as dist


def is_main_process():
    return not dist.is_initialized() or dist.get_rank() == 0


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def get_logger(name="charlm"):
    """Return a logger that is quiet on every process but the first."""
    logger = logging.getLogger(name)
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
        logger.addHandler(handler)
    logger.setLevel(logging.INFO if is_main_process() else logging.WARNING)
    return logger


class AverageMeter:
    """This class keeps a weighted running mean."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.total = 0.0
        self.count = 0

    def update(self, value, count=1):
        self.total += value * count
        self.count += count

    def global_average(self):
        stats = torch.tensor([self.total, self.count], dtype=torch.float64)
        if dist.is_initialized():
            dist.all_reduce(stats)
        return (stats[0] / stats[1].clamp(min=1)).item()


def save_checkpoint(path, model, optimizer, step, args):
    os.makedirs(os.path.dirname(path), exist_ok=True)
    state = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "step": step,
        "args": vars(args),
    }
    torch.save(state, path + ".tmp")
    os.replace(path + ".tmp", path)
