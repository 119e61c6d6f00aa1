"""Forecast hourly electricity load. In IPython, try settings with: %run train.py --cell lstm --tag second"""

import argparse
import os
import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from forecaster import Forecaster, pinball_loss
from reporting import append_result, print_leaderboard, score_forecasts, sparkline
from series import LoadWindows, Scaler, simulate_load
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader
from torch.utils.data.distributed import DistributedSampler

QUANTILES = (0.1, 0.5, 0.9)
RESULTS_DIR = "results"
TEST_DAYS = 4

parser = argparse.ArgumentParser(description="Forecast hourly electricity load.")
parser.add_argument("--tag", default="scratch", help="the name of this run in the leaderboard")
parser.add_argument("--cell", choices=["gru", "lstm"], default="gru")
parser.add_argument("--hidden", type=int, default=16)
parser.add_argument("--days", type=int, default=14)
parser.add_argument("--history", type=int, default=24, help="the hours that the model sees")
parser.add_argument("--horizon", type=int, default=6, help="the hours that the model predicts")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--bs", type=int, default=16)
parser.add_argument("--lr", type=float, default=0.02)
parser.add_argument("--workers", type=int, default=2)
parser.add_argument("--seed", type=int, default=42)


def prepare_data(opt):
    # The test set is the end of the series, so the scaler must not see it.
    hours, load = simulate_load(opt.days, opt.seed)
    cut = len(load) - 24 * TEST_DAYS
    scaler = Scaler().fit(load[:cut])
    scaled = scaler.transform(load)
    train_ds = LoadWindows(hours[:cut], scaled[:cut], opt.history, opt.horizon)
    test_ds = LoadWindows(hours[cut:], scaled[cut:], opt.history, opt.horizon)
    return train_ds, test_ds, scaler


def run_epoch(model, loader, optimizer):
    model.train()
    losses = []
    for past, calendar, future in loader:
        optimizer.zero_grad()
        loss = pinball_loss(model(past, calendar), future, QUANTILES)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 2.0)
        optimizer.step()
        losses.append(loss.item())
    return losses


def test(net, dataset, scaler):
    net.eval()
    past, calendar, future = next(iter(DataLoader(dataset, batch_size=len(dataset))))
    with torch.no_grad():
        forecast = net(past, calendar)
    return score_forecasts(
        scaler.inverse(forecast.numpy()),
        scaler.inverse(future.numpy()),
        scaler.inverse(past[:, :, 0].numpy()),
    )


def save_model(net, scaler, opt):
    path = os.path.join(RESULTS_DIR, opt.tag + ".pt")
    torch.save({"net": net.state_dict(), "scaler": scaler.state_dict(), "opt": vars(opt)}, path)
    print("saved", path)


def train(rank, opt, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method="file://" + store, rank=rank, world_size=opt.workers)
    torch.manual_seed(opt.seed + rank)

    train_ds, test_ds, scaler = prepare_data(opt)
    sampler = DistributedSampler(train_ds, num_replicas=opt.workers, rank=rank)
    loader = DataLoader(train_ds, batch_size=opt.bs, sampler=sampler)
    net = Forecaster(opt.cell, opt.hidden, len(QUANTILES))
    model = DDP(net)
    optimizer = torch.optim.RMSprop(model.parameters(), lr=opt.lr)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)

    for epoch in range(opt.epochs):
        sampler.set_epoch(epoch)
        losses = run_epoch(model, loader, optimizer)
        scheduler.step()
        if rank == 0:
            print(f"epoch {epoch}  {sparkline(losses)}  mean loss {sum(losses) / len(losses):.4f}")

    if rank == 0:
        append_result(RESULTS_DIR, opt, test(net, test_ds, scaler))
        save_model(net, scaler, opt)
    dist.barrier()
    dist.destroy_process_group()


def check_options(opt):
    if opt.days < TEST_DAYS + 3:
        parser.error(f"--days must be at least {TEST_DAYS + 3}")
    if opt.history + opt.horizon > 24 * TEST_DAYS:
        parser.error("the history and the horizon do not fit in the test set")


if __name__ == "__main__":
    opt = parser.parse_args()
    check_options(opt)
    os.makedirs(RESULTS_DIR, exist_ok=True)
    print(f"run {opt.tag}: {opt.cell} with {opt.hidden} units on {opt.workers} workers")
    with tempfile.TemporaryDirectory() as tmp:
        mp.spawn(train, args=(opt, os.path.join(tmp, "store")), nprocs=opt.workers)
    print_leaderboard(RESULTS_DIR)
