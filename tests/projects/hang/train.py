"""Train a small character-level transformer on a text file. Start this script with torchrun."""

import argparse
import math
import os
import time

import torch
import torch.distributed as dist
from data import build_loaders
from model import CharTransformer
from torch.nn.parallel import DistributedDataParallel as DDP
from utils import AverageMeter, get_logger, is_main_process, save_checkpoint, seed_everything


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", default="corpus.txt", help="the file to train on")
    parser.add_argument("--out-dir", default="out", help="the folder for checkpoints")
    parser.add_argument("--block-size", type=int, default=24)
    parser.add_argument("--batch-size", type=int, default=8, help="sequences per process")
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--heads", type=int, default=4)
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--weight-decay", type=float, default=0.05)
    parser.add_argument("--grad-clip", type=float, default=1.0)
    parser.add_argument("--warmup", type=int, default=4)
    parser.add_argument("--max-steps", type=int, default=40)
    parser.add_argument("--log-every", type=int, default=2)
    parser.add_argument("--eval-every", type=int, default=10)
    parser.add_argument("--seed", type=int, default=1337)
    return parser.parse_args()


def lr_factor(step, args):
    """Warm up linearly, and then follow a cosine down to a tenth of the peak."""
    if step < args.warmup:
        return (step + 1) / args.warmup
    progress = (step - args.warmup) / max(1, args.max_steps - args.warmup)
    return 0.1 + 0.45 * (1 + math.cos(math.pi * progress))


def endless(loader):
    epoch = 0
    while True:
        loader.sampler.set_epoch(epoch)
        yield from loader
        epoch += 1


@torch.no_grad()
def evaluate(model, loader):
    model.eval()
    meter = AverageMeter()
    for inputs, targets in loader:
        _, loss = model(inputs, targets)
        meter.update(loss.item(), targets.numel())
    model.train()
    return meter.global_average()


def main():
    args = parse_args()
    dist.init_process_group("gloo")
    log = get_logger()
    seed_everything(args.seed + dist.get_rank())

    train_loader, val_loader, vocab = build_loaders(args.text, args.block_size, args.batch_size)
    net = CharTransformer(len(vocab), args.block_size, args.width, args.layers, args.heads, args.dropout)
    log.info("The model has %d parameters and %d tokens.", net.num_parameters(), len(vocab))
    model = DDP(net)
    optimizer = torch.optim.AdamW(net.parameter_groups(args.weight_decay), lr=args.lr, betas=(0.9, 0.95))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: lr_factor(step, args))

    best_loss = math.inf
    meter = AverageMeter()
    batches = endless(train_loader)
    started = time.time()
    for step in range(1, args.max_steps + 1):
        inputs, targets = next(batches)
        _, loss = model(inputs, targets)
        optimizer.zero_grad(set_to_none=True)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), args.grad_clip)
        optimizer.step()
        scheduler.step()
        meter.update(loss.item(), targets.numel())

        if step % args.log_every == 0:
            lr = scheduler.get_last_lr()[0]
            log.info("step %d | loss %.3f | lr %.1e | %.1fs", step, meter.global_average(), lr, time.time() - started)
            meter.reset()

        if step % args.eval_every == 0:
            if is_main_process():
                val_loss = evaluate(net, val_loader)
                log.info("step %d | val loss %.3f | perplexity %.1f", step, val_loss, math.exp(val_loss))
                if val_loss < best_loss:
                    best_loss = val_loss
                    save_checkpoint(os.path.join(args.out_dir, "best.pt"), net, optimizer, step, args)
            dist.barrier()

    if is_main_process():
        net.eval()
        sample = net.generate(vocab.encode("The ").unsqueeze(0), 60, temperature=0.8)
        log.info("Sample: %r", vocab.decode(sample[0]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
