"""Train speaker embeddings. For example: torchrun --nproc_per_node=2 train.py epochs=3 lr=0.02"""

import csv
import logging
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from config import Config
from network import AdditiveMarginLoss, SpeakerEncoder
from speakers import SpeakerClips, equal_error_rate
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

logger = logging.getLogger("speaker")


class Trainer:
    """The trainer owns the model, the data and the optimizer of one process."""

    def __init__(self, cfg: Config):
        self.cfg = cfg
        self.rank = dist.get_rank()
        self.world_size = dist.get_world_size()
        self.output_dir = Path(cfg.output_dir)
        self.start_epoch = 0
        self.best_eer = 1.0
        self.history = []

        torch.manual_seed(cfg.seed)
        self._build_data()
        self._build_model()
        torch.manual_seed(cfg.seed + 1 + self.rank)
        if cfg.resume:
            self.load(cfg.resume)

    def _build_data(self):
        train_set = SpeakerClips(self.cfg, "train")
        self.sampler = DistributedSampler(train_set, seed=self.cfg.seed)
        self.train_loader = DataLoader(train_set, batch_size=self.cfg.batch_size, sampler=self.sampler)
        self.test_loader = DataLoader(SpeakerClips(self.cfg, "test"), batch_size=2 * self.cfg.batch_size)

    def _build_model(self):
        cfg = self.cfg
        self.encoder = SpeakerEncoder(cfg.num_bands, cfg.channels, cfg.embedding_dim)
        self.model = DistributedDataParallel(self.encoder)
        self.criterion = AdditiveMarginLoss(cfg.embedding_dim, cfg.num_speakers, cfg.margin, cfg.scale)
        self.optimizer = torch.optim.SGD(
            [
                {"params": self.model.parameters()},
                {"params": self.criterion.parameters(), "weight_decay": 0.0},
            ],
            lr=cfg.lr,
            momentum=cfg.momentum,
            weight_decay=cfg.weight_decay,
        )
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, cfg.lr_decay)

    def train_epoch(self, epoch: int) -> tuple[float, float]:
        """Return the mean loss and accuracy over all processes."""
        self.model.train()
        self.sampler.set_epoch(epoch)
        totals = torch.zeros(2)
        for clips, labels in self.train_loader:
            self.optimizer.zero_grad()
            loss, accuracy = self.criterion(self.model(clips), labels)
            loss.backward()
            self.optimizer.step()
            totals += torch.stack([loss.detach(), accuracy])
        self.scheduler.step()
        dist.all_reduce(totals)
        loss, accuracy = (totals / (len(self.train_loader) * self.world_size)).tolist()
        return loss, accuracy

    @torch.no_grad()
    def evaluate(self) -> float:
        """Return the equal error rate on speakers that are not in the training set."""
        self.encoder.eval()
        embeddings, labels = [], []
        for clips, speakers in self.test_loader:
            embeddings.append(self.encoder(clips))
            labels.append(speakers)
        return equal_error_rate(torch.cat(embeddings), torch.cat(labels))

    def save(self, name: str, epoch: int):
        self.output_dir.mkdir(parents=True, exist_ok=True)
        state = {
            "encoder": self.encoder.state_dict(),
            "criterion": self.criterion.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.scheduler.state_dict(),
            "epoch": epoch,
            "best_eer": self.best_eer,
            "history": self.history,
        }
        torch.save(state, self.output_dir / name)

    def load(self, path: str):
        state = torch.load(path, map_location="cpu")
        self.encoder.load_state_dict(state["encoder"])
        self.criterion.load_state_dict(state["criterion"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.scheduler.load_state_dict(state["scheduler"])
        self.start_epoch = state["epoch"] + 1
        self.best_eer = state["best_eer"]
        self.history = state["history"]
        logger.info("Resuming at epoch %d.", self.start_epoch)

    def write_history(self):
        with (self.output_dir / "history.csv").open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["epoch", "loss", "accuracy", "eer"])
            writer.writerows(self.history)

    def fit(self):
        for epoch in range(self.start_epoch, self.cfg.epochs):
            loss, accuracy = self.train_epoch(epoch)
            if self.rank == 0:
                eer = self.evaluate()
                logger.info("epoch %d: loss %.3f, accuracy %.2f, EER %.1f%%", epoch, loss, accuracy, 100 * eer)
                self.history.append([epoch, loss, accuracy, eer])
                if eer < self.best_eer:
                    self.best_eer = eer
                    self.save("best.pt", epoch)
                self.save("last.pt", epoch)
                self.write_history()
            dist.barrier()
        logger.info("The best EER was %.1f%%.", 100 * self.best_eer)


def main():
    cfg = Config.from_overrides(sys.argv[1:])
    dist.init_process_group(backend="gloo")
    level = logging.INFO if dist.get_rank() == 0 else logging.WARNING
    logging.basicConfig(level=level, format="[%(levelname)s] %(message)s")
    logger.info("Settings: %s", cfg.describe())
    try:
        Trainer(cfg).fit()
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
