"""A signal handler raises while the probe is looking at a loader, as it may at any moment."""

import contextlib
import signal

from torch.utils.data import DataLoader


class Preempted(Exception):
    pass


class Numbers(list):
    def __len__(self):
        signal.raise_signal(signal.SIGUSR1)
        return 1


def preempt(*_):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise Preempted


signal.signal(signal.SIGUSR1, preempt)
with contextlib.suppress(Preempted):
    list(DataLoader(Numbers([1])))
    print("the exception was lost")
