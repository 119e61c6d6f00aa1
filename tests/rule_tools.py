"""For a rule's tests: recordings built from events, and real jobs."""

import functools
import os
import re
import signal
import sys
import zlib
from dataclasses import replace

from builders import CLI, FORKED, JOBS, ROOT, started

from ddprepro import api
from ddprepro.catalog.selection import all_catalog_items
from ddprepro.check.analysis import analyse
from ddprepro.check.rules import find_rule
from ddprepro.cli.screens.check import finding_lines
from ddprepro.evidence.collectives import (
    CollectiveArguments,
    CollectiveLog,
    CollectiveRow,
    CollectiveSite,
    CollectiveTable,
)
from ddprepro.evidence.collectives import packed as packed_rows
from ddprepro.evidence.events import LoggedEvent
from ddprepro.evidence.model import ControlFlow, RankState, Stall
from ddprepro.evidence.recording import Node, Recording
from ddprepro.probe.checksums import packed
from ddprepro.probe.collective_ring_buffer import StepCounters
from ddprepro.probe.protocol import (
    Batches,
    DatasetInfo,
    DdpCreated,
    Frame,
    Hyperparameter,
    ModelId,
    ModelInputs,
    OptimizerStepped,
    ParameterLayout,
    ProcessGroupInitialized,
    ProcessStarted,
    Progress,
    StepInputs,
    TrainingEpoch,
    WeightChecksums,
)

catalog = functools.cache(all_catalog_items)
LAUNCHER = 9  # in place of a rank

PRELUDE = """\
import os, time, torch, torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
data = torch.randn(64, 4)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def step(inputs):
    optimizer.zero_grad()
    model(inputs).pow(2).mean().backward()
    optimizer.step()
"""
COUNTING = (
    PRELUDE
    + """\
class Counting(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.norm = torch.nn.BatchNorm1d(4)
        self.register_buffer("total", torch.zeros(()))
        self.register_buffer("peak", torch.zeros(()))
        self.register_buffer("calls", torch.zeros(()))
    def forward(self, inputs):
        self.calls += 1
        self.peak = inputs.max()
        self.total += inputs.sum()
        return super().forward(self.norm(inputs))
model = torch.nn.parallel.DistributedDataParallel(Counting())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for inputs in data[rank::2].split(8):
    step(inputs)
"""
)
SHARDED = PRELUDE.replace(
    "torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))", "fully_shard(torch.nn.Linear(4, 2))"
).replace("dist.init", "from torch.distributed.fsdp import fully_shard\ndist.init")


def at(line, file="train.py"):
    return Frame(file, line, "main", "work()")


def ddp(rank, number=0, group=(0, 1), kind="ddp"):
    return ModelId(number, rank, list(group), len(group), kind)


def recording(*events, ending="exit", returncode=0, **facts):
    """Two ranks under a launcher join, build a DDP and step. Then come the events, each as (rank, event)."""
    first = [(LAUNCHER, ProcessStarted(1, None, None, None))]
    for rank in (0, 1):
        start = ProcessStarted(100 + LAUNCHER, rank, 2, 0)
        first += [
            (rank, event)
            for event in (start, ProcessGroupInitialized(rank, 2, "gloo"), DdpCreated(), OptimizerStepped())
        ]
    seen = [LoggedEvent(event, 100 + rank, float(time)) for time, (rank, event) in enumerate([*first, *events])]
    return Recording([Node(ending, returncode=returncode, ended_at=1000.0, **facts)], seen)


def wait(rank, call, line, progress=None, **surroundings):
    progress = progress or Progress()
    return RankState(
        rank, call, at(line), 60.0, pid=100 + rank, progress=progress, surroundings=ControlFlow(**surroundings)
    )


def deadlocked(*waits):
    return recording(ending="deadlock", returncode=None, deadlock=list(waits))


def call(line, operation="all_reduce", via="", tally=None, ways=None, **arguments):
    site = CollectiveSite(
        [Frame("train.py", line, "main", f"work({line})")], via, surroundings=ControlFlow(**ways or {})
    )
    usual = {} if operation == "barrier" else {"dtype": "float32", "shape": "[1]", "size": 4}
    return site, CollectiveArguments(operation, **usual | arguments), StepCounters(**tally or {})


def calls(*by_rank):
    """A table of each rank's calls in the default group."""
    table = CollectiveTable()
    for rank, made in enumerate(by_rank):
        rows = []
        for number, (site, arguments, tally) in enumerate(made, 1):
            rows.append(CollectiveRow(number, 0, len(table.sites), len(table.arguments), tally))
            table.sites.append(site)
            table.arguments.append(arguments)
        table.logs.append(CollectiveLog(100 + rank, "", rank, len(by_rank), "1", [], packed_rows(rows)))
    return table


def stalled_recording(*waits, seconds=60.0, is_over=False, ending="timeout", returncode=None, **facts):
    stall = Stall([replace(one, world_size=2) for one in waits], seconds, seconds >= 60, is_over)
    return recording(ending=ending, returncode=returncode, stalls=[stall], **facts)


def checksums(values):
    return packed("I", [zlib.crc32(repr(one).encode()) for one in values])


def step_inputs(gradients=(0,), before=(0,), lr="0.1", **facts):
    """Gradients and weights that are equal here have equal checksums."""
    return StepInputs(checksums(gradients), {"lr": Hyperparameter([lr], at(8), 0, False)}, checksums(before), **facts)


def weights(ours, theirs, late="", unreduced=(None, None), number=0, step=3, inputs=(None, None), kind="ddp", **layout):
    """The events of one sampled step, from each rank's values by the parameters' names."""
    events = [(0, ParameterLayout(number, "\n".join(ours), late, [len(values) for values in ours.values()], **layout))]
    for rank, own in enumerate([ours.values(), theirs.values()]):
        kept = [value for values in own for value in values[: 1024 // len(own)]]
        numbers = checksums(own), packed("f", list(map(sum, own))), packed("f", kept)
        model = ddp(rank, number, kind=kind)
        events.append(
            (rank, WeightChecksums(model, step, number, *numbers, at(12), at(7), unreduced[rank], inputs[rank]))
        )
    return events


def parting(ours, theirs, step=3, last_equal=2, **options):
    """One parameter is equal after one step, and differs after another that had these inputs."""
    equal = weights({"w": [1.0]}, {"w": [1.0]}, step=last_equal, inputs=[step_inputs()] * 2, **options)
    return equal + weights({"w": [1.0]}, {"w": [2.0]}, step=step, inputs=(ours, theirs), **options)


def loaded(*by_rank, values=None, size=None, contents=1, **facts):
    """One whole pass in batches of 8, from each rank's indices. `values` gives a rank's sample for an index."""
    size, events = size or sum(map(len, by_rank)), []
    for rank, indices in enumerate(by_rank):
        own = {name: value(rank) if callable(value) else value for name, value in facts.items()}
        own = {"sampler": None, "dataset": DatasetInfo(size, contents, 0, None)} | own
        training = TrainingEpoch(ModelId(0, rank, [], len(by_rank)), False, 0, size, position=at(5), **own)
        batches = [list(indices[start : start + 8]) for start in range(0, len(indices), 8)]
        samples = [[values(rank, index) if values else index for index in batch] for batch in batches]
        events += [(rank, training), (rank, Batches(0, samples, batches, True, True))]
    return [(rank, ProcessGroupInitialized(rank, len(by_rank), "gloo")) for rank in range(2, len(by_rank))] + events


def forwarded(*by_rank):
    """Each rank's inputs, in steps of 8."""
    steps = [[list(own[start : start + 8]) for start in range(0, len(own), 8)] for own in by_rank]
    return [(rank, ModelInputs(ddp(rank), own, at(11), None)) for rank, own in enumerate(steps)]


def findings(recorded):
    report = analyse(recorded, catalog())
    assert not any("the rule failed" in line for line in report.not_checked), report.not_checked
    return report.findings


def advice(recorded):
    return analyse(recorded, catalog()).advice


def rules_and_cases(recorded):
    return [(finding.rule, finding.case) for finding in findings(recorded)]


def broken(case):
    return (ROOT / "cases" / case / "broken.py").read_text()


def report_on(folder, source, ranks=True, **options):
    """Of a real job. Its recording must give the same."""
    (folder / "train.py").write_text(source)
    command = [sys.executable, *([JOBS / "forked.py"] if ranks else []), "train.py"]
    report = api.check(command, cwd=folder, record=folder / "recording", **{"timeout": 300} | options)
    assert not any("failed (" in line for line in report.not_checked), report.not_checked
    (folder / "train.py").unlink()
    assert api.check_recordings(folder / "recording").as_data() == report.as_data()
    return report


def run_and_get_finding(folder, source, **options):
    """The one finding in a real job."""
    report = report_on(folder, source, **options)
    assert len(report.findings) == 1, (report.findings, report.stderr)
    return report.findings[0]


def run_and_get_advice(folder, source):
    report = report_on(folder, source)
    assert (report.findings, len(report.advice)) == ([], 1), (report.advice, report.stderr)
    return report.advice[0]


def line_of(text, source):
    (number,) = (number for number, line in enumerate(source.splitlines(), 1) if text in line)
    return f"train.py:{number}"


def until_it_stalls(folder, source):
    """The notice that a real job's stall brings, and the one finding once SIGTERM has ended it."""
    (folder / "train.py").write_text(source)
    command = [*CLI, "check", "--stall=8", "--record=kept", "--", *FORKED, "train.py"]
    with started(command, cwd=folder, start_new_session=True) as harness:
        assert any("no progress for 8 s, and the job is left running" in line for line in harness.stderr)
        os.killpg(harness.pid, signal.SIGTERM)
        notice, _, summary = harness.stderr.read().partition("ddprepro check: ")
    assert summary.startswith("1 finding (interrupted"), summary
    return notice, api.check_recordings(folder / "kept").findings[0]


def _text_of(finding):
    return " ".join([finding.message, *finding.evidence])


def ranks_in(text):
    """Return the ranks that a finding, or one line of it, names: "ranks 0-2 and 5" gives {0, 1, 2, 5}."""
    text, ranks = text if isinstance(text, str) else _text_of(text), set()
    for names in re.findall(r"\b[Rr]anks? (\d+(?:(?:-|, | and )\d+)*)", text):
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", names):
            ranks.update(range(int(first), int(last or first) + 1))
    return ranks


def numbers_after(word, text):
    """Return the numbers that follow a word such as "step" or "collective" in a finding, or in one line of it."""
    text = text if isinstance(text, str) else _text_of(text)
    return {int(number) for number in re.findall(rf"\b{word} (\d+)", text, re.IGNORECASE)}


def assert_matches_example(finding):
    """Assert that the rule's page shows real output, with its ranks, lines and steps. "..." stands for any text."""
    shown = "\n".join("".join(text for text, _ in parts) for parts in finding_lines(finding))
    example, seen = (" ".join(text.split()) for text in (find_rule(finding.rule).example, shown))
    pattern = ".*".join(re.escape(part.strip()) for part in example.split("..."))
    assert re.fullmatch(pattern, seen), f"the real output is:\n{shown}"
