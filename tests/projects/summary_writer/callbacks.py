"""Callbacks extend the training loop. They run on every process."""

import math
import os
import time

import torch
from torch.utils.tensorboard import SummaryWriter


class Callback:
    def on_fit_start(self, trainer):
        pass

    def on_step_end(self, trainer, loss):
        pass

    def on_epoch_end(self, trainer, metrics):
        pass

    def on_fit_end(self, trainer):
        pass


class ConsoleReport(Callback):
    def on_fit_start(self, trainer):
        self.started = time.monotonic()

    def on_epoch_end(self, trainer, metrics):
        if trainer.is_master:
            values = " ".join(f"{name}={value:.4f}" for name, value in metrics.items())
            print(f"[{time.monotonic() - self.started:5.1f}s] epoch {trainer.epoch}: {values}")


class TensorBoard(Callback):
    """Write the curves of the run, and histograms of the weights."""

    def __init__(self, run_dir, every):
        self.every = every
        self.writer = SummaryWriter(os.path.join(run_dir, "events"))

    def on_step_end(self, trainer, loss):
        if trainer.is_master and trainer.step % self.every == 0:
            self.writer.add_scalar("train/loss", loss, trainer.step)
            self.writer.add_scalar("train/lr", trainer.optimizer.param_groups[0]["lr"], trainer.step)

    def on_epoch_end(self, trainer, metrics):
        if not trainer.is_master:
            return
        for name, value in metrics.items():
            self.writer.add_scalar(f"valid/{name}", value, trainer.step)
        for name, parameter in trainer.module.named_parameters():
            self.writer.add_histogram(name, parameter, trainer.step)

    def on_fit_end(self, trainer):
        self.writer.close()


class KeepBest(Callback):
    """Save the weights whenever the monitored metric reaches a new low."""

    def __init__(self, run_dir, monitor="rmse"):
        self.path = os.path.join(run_dir, "best.pth")
        self.monitor = monitor
        self.best = math.inf

    def on_epoch_end(self, trainer, metrics):
        if trainer.is_master and metrics[self.monitor] < self.best:
            self.best = metrics[self.monitor]
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
            torch.save({"weights": trainer.module.state_dict(), "epoch": trainer.epoch, **metrics}, self.path)


class EarlyStopping(Callback):
    """Stop when the monitored metric has not improved for some epochs."""

    def __init__(self, patience, monitor="rmse", min_delta=1e-4):
        self.patience = patience
        self.monitor = monitor
        self.min_delta = min_delta
        self.best = math.inf
        self.bad_epochs = 0

    def on_epoch_end(self, trainer, metrics):
        if metrics[self.monitor] < self.best - self.min_delta:
            self.best = metrics[self.monitor]
            self.bad_epochs = 0
        else:
            self.bad_epochs += 1
        if self.bad_epochs >= self.patience:
            trainer.should_stop = True
