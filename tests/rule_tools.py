"""Helpers for the tests of rules. They build recordings from events, run real jobs, and read findings."""

import functools
import os
import re
import signal
import subprocess
import zlib
from dataclasses import replace

import pytest
from builders import CLI, FORKED, JOB_PYTHON, JOBS, ROOT, started

from ddprepro import api
from ddprepro.catalog.selection import all_catalog_items
from ddprepro.catalog.versions import in_range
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
from ddprepro.evidence.collectives import pack_rows as packed_rows
from ddprepro.evidence.events import LoggedEvent
from ddprepro.evidence.model import ControlFlow, RankState, Stall
from ddprepro.evidence.recording import Node, Recording
from ddprepro.probe.checksums import pack_base64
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
LAUNCHER = 9  # used in place of a rank, for the events of the launcher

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
SHARDED_JOB = (JOBS / "sharded.py").read_text()


@functools.cache
def has_torch(oldest):
    """Return True if the jobs run on this torch version or a later one."""
    code = "import importlib.metadata; print(importlib.metadata.version('torch'))"
    return in_range(subprocess.check_output([JOB_PYTHON, "-c", code], text=True).strip(), f">={oldest}")


def needs_torch(oldest, reason):
    return pytest.mark.skipif(not has_torch(oldest), reason=f"before torch {oldest}, {reason}")


needs_cpu_autocast = needs_torch("2.4", "attention with a mask does not run under autocast on the CPU")
needs_stand_in = needs_torch("2.16", "the stand-in device has not been tried")
needs_fsdp2 = needs_torch("2.6", "fully_shard is not public")
needs_meshes = needs_torch("2.11", "jobs/sharded.py has not been tried")


def at(line, file="train.py"):
    """Return a stack frame at this line."""
    return Frame(file, line, "main", "work()")


def ddp(rank, number=0, group=(0, 1), kind="ddp"):
    """Return the id of one rank's replica of a model."""
    return ModelId(number, rank, list(group), len(group), kind)


def recording(*events, ending="exit", returncode=0, **options):
    """Return a recording of two ranks that initialize a process group, build a DDP model and take one step.

    `events` are (rank, event) pairs that follow that. The keyword arguments are fields of the recording's Node.
    """
    first = [(LAUNCHER, ProcessStarted(1, None, None, None))]
    for rank in (0, 1):
        start = ProcessStarted(100 + LAUNCHER, rank, 2, 0)
        first += [
            (rank, event)
            for event in (start, ProcessGroupInitialized(rank, 2, "gloo"), DdpCreated(), OptimizerStepped())
        ]
    seen = [LoggedEvent(event, 100 + rank, float(time)) for time, (rank, event) in enumerate([*first, *events])]
    return Recording([Node(ending, returncode=returncode, ended_at=1000.0, **options)], seen)


def wait(rank, call, line, progress=None, **surroundings):
    """Return the state of a rank that has been at this line for 60 s, in the distributed call `call` or in none."""
    progress = progress or Progress()
    return RankState(
        rank, call, at(line), 60.0, pid=100 + rank, progress=progress, surroundings=ControlFlow(**surroundings)
    )


def deadlocked(*waits):
    """Return a recording of a job that was killed after a deadlock was proved with these rank states."""
    return recording(ending="deadlock", returncode=None, deadlock=list(waits))


def call(line, operation="all_reduce", via="", tally=None, ways=None, **arguments):
    """Return one collective for `calls`. `tally` has fields of StepCounters, and `ways` has fields of ControlFlow."""
    site = CollectiveSite(
        [Frame("train.py", line, "main", f"work({line})")], via, surroundings=ControlFlow(**ways or {})
    )
    usual = {} if operation == "barrier" else {"dtype": "float32", "shape": "[1]", "size": 4}
    return site, CollectiveArguments(operation, **usual | arguments), StepCounters(**tally or {})


def calls(*by_rank):
    """Return a table of collectives in the default process group, from one list of collectives for each rank."""
    table = CollectiveTable()
    for rank, collectives in enumerate(by_rank):
        rows = []
        for number, (site, arguments, tally) in enumerate(collectives, 1):
            rows.append(CollectiveRow(number, 0, len(table.sites), len(table.arguments), tally))
            table.sites.append(site)
            table.arguments.append(arguments)
        table.logs.append(CollectiveLog(100 + rank, "", rank, len(by_rank), "1", [], packed_rows(rows)))
    return table


def stalled_recording(*waits, seconds=60.0, is_over=False, ending="timeout", returncode=None, **options):
    """Return a recording of a job that had one stall with these rank states."""
    stall = Stall([replace(state, world_size=2) for state in waits], seconds, seconds >= 60, is_over)
    return recording(ending=ending, returncode=returncode, stalls=[stall], **options)


def checksums(values):
    return pack_base64("I", [zlib.crc32(repr(value).encode()) for value in values])


def step_inputs(gradients=(0,), before=(0,), lr="0.1", **options):
    """Return the inputs of an optimizer step. Equal `gradients`, or equal weights `before` it, get equal checksums."""
    return StepInputs(checksums(gradients), {"lr": Hyperparameter([lr], at(8), 0, False)}, checksums(before), **options)


def weights(ours, theirs, late="", unreduced=(None, None), number=0, step=3, inputs=(None, None), kind="ddp", **layout):
    """Return the events of one checked step. `ours` and `theirs` map parameter names to the values on ranks 0 and 1."""
    events = [(0, ParameterLayout(number, "\n".join(ours), late, [len(values) for values in ours.values()], **layout))]
    for rank, parameters in enumerate([ours.values(), theirs.values()]):
        kept = [value for values in parameters for value in values[: 1024 // len(parameters)]]
        numbers = checksums(parameters), pack_base64("f", list(map(sum, parameters))), pack_base64("f", kept)
        model = ddp(rank, number, kind=kind)
        events.append(
            (rank, WeightChecksums(model, step, number, *numbers, at(12), at(7), unreduced[rank], inputs[rank]))
        )
    return events


def parting(ours, theirs, step=3, last_equal=2, **options):
    """Return the events of replicas that are equal at step `last_equal` and diverge at `step`, given these inputs."""
    equal = weights({"w": [1.0]}, {"w": [1.0]}, step=last_equal, inputs=[step_inputs()] * 2, **options)
    return equal + weights({"w": [1.0]}, {"w": [2.0]}, step=step, inputs=(ours, theirs), **options)


def loaded(*by_rank, values=None, size=None, contents=1, **options):
    """Return the events of one whole epoch, in batches of 8, from the dataset indices of each rank.

    `values(rank, index)` returns a sample. The other keywords are fields of TrainingEpoch, or functions of the rank.
    """
    size = size or sum(map(len, by_rank))
    events = []
    for rank, indices in enumerate(by_rank):
        fields = {"sampler": None, "dataset": DatasetInfo(size, contents, 0, None)}
        fields |= {name: value(rank) if callable(value) else value for name, value in options.items()}
        training = TrainingEpoch(ModelId(0, rank, [], len(by_rank)), False, 0, size, position=at(5), **fields)
        batches = [list(indices[start : start + 8]) for start in range(0, len(indices), 8)]
        samples = [[values(rank, index) if values else index for index in batch] for batch in batches]
        events += [(rank, training), (rank, Batches(0, samples, batches, True, True))]
    return [(rank, ProcessGroupInitialized(rank, len(by_rank), "gloo")) for rank in range(2, len(by_rank))] + events


def forwarded(*by_rank):
    """Return the events for the samples that each rank passed to its model, 8 in each step."""
    steps = [[list(samples[start : start + 8]) for start in range(0, len(samples), 8)] for samples in by_rank]
    return [(rank, ModelInputs(ddp(rank), inputs, at(11), None)) for rank, inputs in enumerate(steps)]


def internal_errors(reasons):
    """Return the items of a report's `not_checked` that tell of an error in the probe, a rule or the harness."""
    return [
        reason for reason in reasons if re.match(r"The probe could not record |The rule |ddprepro could not ", reason)
    ]


def findings(recorded):
    """Return the findings in a recording, and assert that no rule crashed."""
    report = analyse(recorded, catalog())
    assert not any("crashed" in line for line in report.not_checked), report.not_checked
    return report.findings


def advice(recorded):
    return analyse(recorded, catalog()).advice


def rules_and_cases(recorded):
    return [(finding.rule, finding.case) for finding in findings(recorded)]


def broken(case):
    """Return the source of a built-in case's broken script."""
    return (ROOT / "cases" / case / "broken.py").read_text()


def report_on(folder, source, ranks=True, arguments=(), **options):
    """Run a real job under `check`, and return its report. Assert that its recording gives the same report."""
    (folder / "train.py").write_text(source)
    command = [JOB_PYTHON, *([JOBS / "forked.py"] if ranks else []), "train.py", *arguments]
    report = api.check(command, cwd=folder, record=folder / "recording", **{"timeout": 300} | options)
    assert internal_errors(report.not_checked) == []
    (folder / "train.py").unlink()
    assert api.check_recordings(folder / "recording").as_data() == report.as_data()
    return report


def run_and_get_finding(folder, source, **options):
    """Run a real job that must have exactly one finding, and return that finding."""
    report = report_on(folder, source, **options)
    assert len(report.findings) == 1, (report.findings, report.stderr)
    return report.findings[0]


def run_and_get_advice(folder, source):
    """Run a real job that must have no finding and exactly one piece of advice, and return that advice."""
    report = report_on(folder, source)
    assert (report.findings, len(report.advice)) == ([], 1), (report.advice, report.stderr)
    return report.advice[0]


def sharded_report(folder, ranks, *variants):
    """Run jobs/sharded.py under `check`, as train.py."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FORKED_RANKS", str(ranks))
        return report_on(folder, SHARDED_JOB, arguments=variants)


def sharded_finding(folder, ranks, variant):
    report = sharded_report(folder, ranks, variant)
    assert (len(report.findings), report.advice) == (1, []), (report.findings, report.stderr)
    return report.findings[0]


def line_of(text, source):
    """Return the location of the only line of the source that contains the text."""
    (number,) = (number for number, line in enumerate(source.splitlines(), 1) if text in line)
    return f"train.py:{number}"


def until_it_stalls(folder, source):
    """Run a real job until it stalls, then stop it. Return the stall notice without its first line, and the finding."""
    (folder / "train.py").write_text(source)
    command = [*CLI, "check", "--stall=8", "--record=kept", "--", *FORKED, "train.py"]
    with started(command, cwd=folder, start_new_session=True) as harness:
        assert any(re.match(r"ddprepro: .*\b8 s\b", line) for line in harness.stderr)
        os.killpg(harness.pid, signal.SIGTERM)
        notice, _, summary = harness.stderr.read().partition("ddprepro check: ")
    assert re.match(r"1 finding;.* \(interrupted", summary), summary
    return notice, api.check_recordings(folder / "kept").findings[0]


def _text_of(finding):
    return " ".join([finding.message, *finding.evidence])


def ranks_in(text):
    """Return the ranks that a finding, or one line of it, names: "ranks 0-2 and 5" gives {0, 1, 2, 5}."""
    text = text if isinstance(text, str) else _text_of(text)
    ranks = set()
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
