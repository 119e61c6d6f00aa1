from collections import Counter
from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.replicas.group_by_model import model_of, peers
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import SharedStorage
from ddprepro.text import name_ranks, some_of


def find(recording: Recording) -> Iterator[RuleResult]:
    for group in peers(recording, SharedStorage, apart_by=lambda seen: seen.node):
        events = [seen.event for seen in group]
        users = Counter(memory for event in events for memory in set(event.memory.values()))
        shared = {name: None for event in events for name, memory in event.memory.items() if users[memory] > 1}
        if shared:
            ranks = name_ranks(event.ddp.rank for event in events if shared.keys() & event.memory.keys())
            yield RuleResult(
                f"{ranks} train the same memory, so each update lands once for every rank",
                location_of(events[0].position),
                [f"in shared storage: {some_of(list(shared))}"],
                "shared_model_args",
                subject=model_of(events[0]),
            )


RULE = Rule(
    id="parameters_shared",
    kind="silent",
    title="Several ranks train the same memory",
    explanation="""\
The same file, or the same CUDA IPC handle, is behind a parameter on several ranks of one host. That happens to a
model that is passed to `mp.spawn`.""",
    checks="shared storage",
    needs=required_evidence.STORAGE,
    supersedes=("parameters_differ", "state_differs_before_step"),
    cases=("shared_model_args",),
    example="""\
parameters_shared at train.py:23
  ranks 0-1 train the same memory, so each update lands once for every rank
  in shared storage: bias, weight
  Case: shared_model_args
  Fix: Give each rank its own weights: `copy.deepcopy` the model in the rank, or build it there.""",
    find=find,
)
