"""The training loop."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
import torch.utils.data as data


class Trainer:
    """Fit a model to ratings, and tell the callbacks about the progress."""

    def __init__(self, config, callbacks=()):
        self.config = config
        self.callbacks = list(callbacks)
        self.module = None
        self.optimizer = None
        self.epoch = 0
        self.step = 0
        self.should_stop = False

    @property
    def is_master(self):
        return dist.get_rank() == 0

    def emit(self, event, *args):
        for callback in self.callbacks:
            getattr(callback, event)(self, *args)

    def make_loader(self, dataset, shuffle):
        sampler = data.DistributedSampler(dataset, shuffle=shuffle, seed=self.config["seed"])
        return data.DataLoader(dataset, batch_size=self.config["train"]["batch_size"], sampler=sampler)

    def train_epoch(self, model, loader):
        model.train()
        loader.sampler.set_epoch(self.epoch)
        for batch in loader:
            loss = F.mse_loss(model(batch["user"], batch["item"]), batch["rating"])
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.step += 1
            self.emit("on_step_end", loss.item())

    def validate(self, model, loader):
        """Return metrics that are the same on every process."""
        model.eval()
        sums = torch.zeros(3)
        with torch.no_grad():
            for batch in loader:
                error = model(batch["user"], batch["item"]).clamp(1, 5) - batch["rating"]
                sums[0] += error.square().sum()
                sums[1] += error.abs().sum()
                sums[2] += len(error)
        dist.all_reduce(sums, op=dist.ReduceOp.SUM)
        squared, absolute, count = sums.tolist()
        return {"rmse": (squared / count) ** 0.5, "mae": absolute / count}

    def fit(self, module, train_set, valid_set):
        options = self.config["train"]
        self.module = module
        model = torch.nn.parallel.DistributedDataParallel(module)
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=options["lr"], weight_decay=options["weight_decay"])
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(self.optimizer, factor=0.5, patience=1)
        train_loader = self.make_loader(train_set, shuffle=True)
        valid_loader = self.make_loader(valid_set, shuffle=False)

        self.emit("on_fit_start")
        while self.epoch < options["epochs"] and not self.should_stop:
            self.epoch += 1
            self.train_epoch(model, train_loader)
            metrics = self.validate(model, valid_loader)
            scheduler.step(metrics["rmse"])
            self.emit("on_epoch_end", metrics)
        self.emit("on_fit_end")
