"""Train a rating predictor on several processes.

Usage:
    python train.py config.json --set train.epochs=3 --set run_name=short
"""

import argparse
import json
import tempfile

import callbacks
import engine
import recommender
import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def apply_override(config, assignment):
    """Set one dotted key. A value that is not valid JSON is taken as a string."""
    key, text = assignment.split("=", 1)
    *parents, leaf = key.split(".")
    for name in parents:
        config = config[name]
    if leaf not in config:
        raise KeyError(f"unknown option {key}")
    try:
        config[leaf] = json.loads(text)
    except json.JSONDecodeError:
        config[leaf] = text


def load_config():
    parser = argparse.ArgumentParser()
    parser.add_argument("config")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    with open(options.config) as handle:
        config = json.load(handle)
    for assignment in options.set:
        apply_override(config, assignment)
    return config


def make_callbacks(config):
    run_dir = f"{config['log_dir']}/{config['run_name']}"
    return [
        callbacks.ConsoleReport(),
        callbacks.TensorBoard(run_dir, config["train"]["log_every"]),
        callbacks.KeepBest(run_dir),
        callbacks.EarlyStopping(config["train"]["patience"]),
    ]


def run(rank, trainer, rendezvous):
    config = trainer.config
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=config["world_size"])
    torch.manual_seed(config["seed"] + rank)
    train_set, valid_set = recommender.load_ratings(config["data"], config["seed"])
    model = recommender.RatingModel(config["data"]["users"], config["data"]["items"], **config["model"])
    trainer.fit(model, train_set, valid_set)
    dist.destroy_process_group()


def main():
    config = load_config()
    print(json.dumps(config))
    trainer = engine.Trainer(config, make_callbacks(config))
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(run, args=(trainer, f"file://{folder}/store"), nprocs=config["world_size"], join=True)


if __name__ == "__main__":
    main()
