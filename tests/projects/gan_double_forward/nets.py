"""The two networks follow the DCGAN design, scaled down to 16 by 16 pixels."""

import copy

import torch
import torch.nn as nn


def count_parameters(net):
    return sum(p.numel() for p in net.parameters())


def weights_init(m):
    if isinstance(m, (nn.Conv2d, nn.ConvTranspose2d)):
        nn.init.normal_(m.weight, 0.0, 0.02)
    elif isinstance(m, nn.BatchNorm2d):
        nn.init.normal_(m.weight, 1.0, 0.02)
        nn.init.zeros_(m.bias)


def up_block(c_in, c_out, stride, padding):
    return nn.Sequential(
        nn.ConvTranspose2d(c_in, c_out, 4, stride, padding, bias=False),
        nn.BatchNorm2d(c_out),
        nn.ReLU(inplace=True),
    )


class Generator(nn.Module):
    def __init__(self, latent_dim, channels):
        super().__init__()
        self.main = nn.Sequential(
            up_block(latent_dim, channels * 2, stride=1, padding=0),
            up_block(channels * 2, channels, stride=2, padding=1),
            nn.ConvTranspose2d(channels, 1, 4, 2, 1),
            nn.Tanh(),
        )
        self.apply(weights_init)

    def forward(self, z):
        return self.main(z[:, :, None, None])


class Discriminator(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.main = nn.Sequential(
            nn.Conv2d(1, channels, 4, 2, 1),
            nn.LeakyReLU(0.2, inplace=True),
            nn.Conv2d(channels, channels * 2, 4, 2, 1, bias=False),
            nn.BatchNorm2d(channels * 2),
            nn.LeakyReLU(0.2, inplace=True),
            nn.Conv2d(channels * 2, 1, 4),
        )
        self.apply(weights_init)

    def forward(self, images):
        return self.main(images).flatten()


class MovingAverage:
    """This class keeps a smoothed copy of a network, which gives steadier samples."""

    def __init__(self, net, decay):
        self.net = copy.deepcopy(net).eval().requires_grad_(False)
        self.decay = decay

    @torch.no_grad()
    def update(self, source):
        for mine, theirs in zip(self.net.parameters(), source.parameters(), strict=True):
            mine.lerp_(theirs, 1 - self.decay)
        for mine, theirs in zip(self.net.buffers(), source.buffers(), strict=True):
            mine.copy_(theirs)
