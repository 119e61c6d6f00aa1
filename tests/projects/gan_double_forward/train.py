"""Train a GAN that draws shapes. Launch it with torchrun."""

import logging
import os

import nets
import options
import shapes
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

log = logging.getLogger(__name__)


def adversarial_loss(logits, label):
    return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))


def average_over_ranks(values):
    stacked = torch.stack([value.detach() for value in values])
    dist.all_reduce(stacked)
    return (stacked / dist.get_world_size()).tolist()


class GANSolver:
    def __init__(self, opt):
        self.opt = opt
        self.epoch = 0
        self.iteration = 0

        self.netG = DistributedDataParallel(nets.Generator(opt.latent_dim, opt.g_channels))
        self.netD = DistributedDataParallel(nets.Discriminator(opt.d_channels))
        self.ema = nets.MovingAverage(self.netG.module, opt.ema_decay)
        self.optG = torch.optim.Adam(self.netG.parameters(), lr=opt.g_lr, betas=(opt.beta1, 0.999))
        self.optD = torch.optim.Adam(self.netD.parameters(), lr=opt.d_lr, betas=(opt.beta1, 0.999))
        self.schedulers = [torch.optim.lr_scheduler.CosineAnnealingLR(o, opt.epochs) for o in (self.optG, self.optD)]

        self.dataset = shapes.ShapesDataset(opt.dataset_size, opt.seed)
        self.sampler = DistributedSampler(self.dataset)
        self.loader = DataLoader(self.dataset, batch_size=opt.batch_size, sampler=self.sampler, drop_last=True)
        self.fixed_noise = torch.randn(16, opt.latent_dim)

    def stateful_parts(self):
        return {
            "netG": self.netG.module,
            "netD": self.netD.module,
            "ema": self.ema.net,
            "optG": self.optG,
            "optD": self.optD,
            "schedG": self.schedulers[0],
            "schedD": self.schedulers[1],
        }

    def save(self):
        state = {name: part.state_dict() for name, part in self.stateful_parts().items()}
        state.update(epoch=self.epoch, iteration=self.iteration)
        torch.save(state, os.path.join(self.opt.outf, "latest.pth"))

    def restore(self, path):
        state = torch.load(path, map_location="cpu")
        for name, part in self.stateful_parts().items():
            part.load_state_dict(state[name])
        self.epoch = state["epoch"]
        self.iteration = state["iteration"]
        log.info("Restored %s at epoch %d", path, self.epoch)

    def update_discriminator(self, real, fake):
        self.optD.zero_grad()
        loss_real = adversarial_loss(self.netD(real), self.opt.real_label)
        loss_fake = adversarial_loss(self.netD(fake.detach()), 0.0)
        loss = 0.5 * (loss_real + loss_fake)
        loss.backward()
        self.optD.step()
        return loss

    def update_generator(self, fake):
        self.optG.zero_grad()
        loss = adversarial_loss(self.netD(fake), 1.0)
        loss.backward()
        self.optG.step()
        self.ema.update(self.netG.module)
        return loss

    @torch.no_grad()
    def sample(self):
        fake = self.ema.net(self.fixed_noise)
        real = torch.stack([self.dataset[i] for i in range(len(fake))])
        shapes.save_grid(fake, os.path.join(self.opt.outf, f"epoch_{self.epoch:03d}.pgm"))
        log.info("Epoch %d has a moment distance of %.4f", self.epoch, shapes.moment_distance(real, fake))

    def train_epoch(self):
        self.sampler.set_epoch(self.epoch)
        for real in self.loader:
            fake = self.netG(torch.randn(real.size(0), self.opt.latent_dim))
            loss_d = self.update_discriminator(real, fake)
            loss_g = self.update_generator(fake)
            self.iteration += 1
            if self.iteration % self.opt.print_freq == 0:
                log.info("[%d] Loss_D: %.4f Loss_G: %.4f", self.iteration, *average_over_ranks([loss_d, loss_g]))
        for scheduler in self.schedulers:
            scheduler.step()
        self.epoch += 1

    def solve(self):
        while self.epoch < self.opt.epochs:
            self.train_epoch()
            if dist.get_rank() == 0:
                self.sample()
                self.save()
            dist.barrier()


def main():
    opt = options.parse()
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    logging.basicConfig(format="%(asctime)s %(message)s", level=logging.INFO if rank == 0 else logging.ERROR)
    log.info(opt)
    os.makedirs(opt.outf, exist_ok=True)
    torch.manual_seed(opt.seed + rank)

    solver = GANSolver(opt)
    log.info("The generator has %d parameters", nets.count_parameters(solver.netG))
    log.info("The discriminator has %d parameters", nets.count_parameters(solver.netD))
    if opt.checkpoint:
        solver.restore(opt.checkpoint)
    solver.solve()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
