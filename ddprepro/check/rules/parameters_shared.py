"""Several ranks on one node train a parameter that is stored in the same memory.

The memory is the same shared-memory file, or has the same CUDA IPC handle. This happens to a model that is passed as an
argument to `mp.spawn`.
"""

from collections import Counter
from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.replicas.group_by_model import events_by_model, model_key
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import SharedStorage
from ddprepro.text import format_ranks, join_with_limit


def find(recording: Recording) -> Iterator[RuleResult]:
    for group in events_by_model(recording, SharedStorage, split_by=lambda logged: logged.node):
        events = [logged.event for logged in group]
        rank_counts = Counter(memory for event in events for memory in set(event.memory.values()))
        shared = {name: None for event in events for name, memory in event.memory.items() if rank_counts[memory] > 1}
        if shared:
            ranks = format_ranks(event.ddp.rank for event in events if shared.keys() & event.memory.keys())
            message = f"The parameters of {ranks} are in the same memory, so each update is applied once per rank."
            evidence = [f"Parameters in shared memory: {join_with_limit(list(shared))}"]
            location = location_of(events[0].position)
            yield RuleResult(message, location, evidence, "shared_model_args", subject=model_key(events[0]))


RULE = Rule(
    kind="silent",
    title="Several ranks train parameters that are in the same memory",
    checks="shared parameter memory",
    needs=required_evidence.PARAMETER_MEMORY,
    supersedes=("parameters_differ", "state_differs_before_step"),
    cases=("shared_model_args",),
    example="""\
parameters_shared at train.py:23
  The parameters of ranks 0-1 are in the same memory, so each update is applied once per rank.
  Parameters in shared memory: bias, weight
  Case: shared_model_args
  Fix: ...""",
)
