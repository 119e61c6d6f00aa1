"""Looks at what the probe wraps, as frameworks do."""

import inspect
import multiprocessing
import pickle
import subprocess
import sys
import warnings

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader


class Actor(multiprocessing.get_context("fork").Process):
    def run(self):
        print(sorted(pickle.loads(pickle.dumps({k: v for k, v in vars(self).items() if k != "_config"}))))


class Warns(DataLoader):
    def _get_iterator(self):
        warnings.warn("to the loop", stacklevel=3)
        return super()._get_iterator()


for function in (
    DistributedDataParallel.__init__,
    DataLoader.__iter__,
    dist.init_process_group,
    torch.autograd.backward,
):
    print(inspect.getfullargspec(function).args, list(inspect.signature(function).parameters), function.__qualname__)
    print(inspect.getsource(function)[:80], pickle.loads(pickle.dumps(function)) is function)
sys.stdout.flush()
actor = Actor()
actor.start()
actor.join()
with subprocess.Popen(["true"]) as child:
    pass
print(actor.exitcode, sorted(vars(child)), sorted(vars(sys.modules["subprocess"].__loader__)))
print(sorted(vars(torch.cuda.__loader__)), sys.path)
print(list(Warns([1])))
