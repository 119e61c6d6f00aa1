"""Train a distance-aware classifier, and measure how well it detects points far from the training data."""

import argparse
import copy
import json
import os
import socket
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from uncertainty import metrics
from uncertainty.datasets import make_splits
from uncertainty.models import build_model


@dataclass
class Experiment:
    """An experiment holds everything that a worker needs."""

    args: argparse.Namespace
    model: nn.Module
    train_set: Dataset
    val_set: Dataset
    far_set: Dataset

    @property
    def folder(self):
        return Path(self.args.results) / self.args.name


def get_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--name", default="spirals")
    parser.add_argument("--results", default="results")
    parser.add_argument("--nprocs", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)

    data = parser.add_argument_group("data")
    data.add_argument("--samples", type=int, default=480)
    data.add_argument("--classes", type=int, default=3)
    data.add_argument("--noise", type=float, default=0.15)

    model = parser.add_argument_group("model")
    model.add_argument("--hidden", type=int, default=32)
    model.add_argument("--depth", type=int, default=3)
    model.add_argument("--features", type=int, default=64)
    model.add_argument("--dropout", type=float, default=0.05)

    optimization = parser.add_argument_group("optimization")
    optimization.add_argument("--epochs", type=int, default=5)
    optimization.add_argument("--batch-size", type=int, default=32)
    optimization.add_argument("--lr", type=float, default=1e-2)
    optimization.add_argument("--label-smoothing", type=float, default=0.0)
    return parser.parse_args()


def free_port():
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return sock.getsockname()[1]


def train_one_epoch(model, loader, criterion, optimizer, scheduler):
    model.train()
    total = torch.zeros(2)
    for points, labels in loader:
        loss = criterion(model(points), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        total += torch.tensor([loss.item() * len(labels), len(labels)])
    dist.all_reduce(total)
    return (total[0] / total[1]).item()


@torch.no_grad()
def predict(model, dataset):
    model.eval()
    batches = [(model(points).softmax(dim=1), labels) for points, labels in DataLoader(dataset, batch_size=128)]
    return torch.cat([probs for probs, _ in batches]), torch.cat([labels for _, labels in batches])


def report(experiment, model):
    probs, labels = predict(model, experiment.val_set)
    far_probs, _ = predict(model, experiment.far_set)
    scores = metrics.summarize(probs, labels, far_probs)
    print(metrics.format_table(scores))
    experiment.folder.mkdir(parents=True, exist_ok=True)
    (experiment.folder / "scores.json").write_text(json.dumps(scores, indent=2))
    torch.save({"args": vars(experiment.args), "model": model.state_dict()}, experiment.folder / "model.pt")


def worker(rank, experiment):
    args = experiment.args
    torch.set_num_threads(1)
    dist.init_process_group("gloo", rank=rank, world_size=args.nprocs)
    torch.manual_seed(args.seed + rank)

    # Each process trains a private copy of the initial weights.
    network = copy.deepcopy(experiment.model)
    model = DistributedDataParallel(network)
    sampler = DistributedSampler(experiment.train_set, seed=args.seed)
    loader = DataLoader(experiment.train_set, batch_size=args.batch_size, sampler=sampler)
    criterion = nn.CrossEntropyLoss(label_smoothing=args.label_smoothing)
    optimizer = torch.optim.Adam(model.parameters(), lr=args.lr)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.lr, total_steps=args.epochs * len(loader))

    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        loss = train_one_epoch(model, loader, criterion, optimizer, scheduler)
        if rank == 0:
            accuracy = metrics.accuracy(*predict(network, experiment.val_set))
            print(f"Epoch {epoch + 1}/{args.epochs}  loss={loss:.4f}  val_acc={accuracy:.3f}")

    if rank == 0:
        report(experiment, network)
    dist.barrier()
    dist.destroy_process_group()


def main():
    args = get_arguments()
    torch.manual_seed(args.seed)
    train_set, val_set, far_set = make_splits(args.samples, args.classes, args.noise, args.seed)
    model = build_model(args)
    print(f"Training {sum(p.numel() for p in model.parameters()):,} parameters on {len(train_set)} points")

    experiment = Experiment(args, model, train_set, val_set, far_set)
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    os.environ.setdefault("MASTER_PORT", str(free_port()))
    mp.spawn(worker, args=(experiment,), nprocs=args.nprocs)
    print(f"The results are in {experiment.folder}")


if __name__ == "__main__":
    main()
