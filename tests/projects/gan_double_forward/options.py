"""Command-line options for the shapes GAN."""

import argparse
import dataclasses


@dataclasses.dataclass(frozen=True)
class Options:
    dataset_size: int = 192
    latent_dim: int = 16
    g_channels: int = 8
    d_channels: int = 8
    batch_size: int = 16
    epochs: int = 2
    g_lr: float = 2e-4
    d_lr: float = 4e-4
    beta1: float = 0.5
    real_label: float = 0.9
    ema_decay: float = 0.95
    print_freq: int = 3
    seed: int = 999
    outf: str = "samples"
    checkpoint: str = ""


def parse():
    """Make one flag for each field of Options."""
    parser = argparse.ArgumentParser(formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    for field in dataclasses.fields(Options):
        parser.add_argument("--" + field.name, type=field.type, default=field.default)
    options = Options(**vars(parser.parse_args()))
    if options.batch_size < 2:
        parser.error("batch normalization needs at least two images")
    return options
