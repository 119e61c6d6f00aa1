"""`eval()` turns dropout off, and makes BatchNorm use its running statistics, until the next call of `train()`.

This rule reports a training step that follows an evaluation while those layers are still in eval mode. It looks at the
layers themselves, because `model.module.eval()` does not change the `training` flag of the DDP wrapper. The advice
points to the call of `eval()`. After `train(False)`, it points to the step.

It does not report single layers that are put in eval mode, as when BatchNorm is frozen, or a module whose parameters
are not trained. It does not see dropout that is called as a function. Some methods, such as PPO, train in eval mode on
purpose, so this rule gives only advice.
"""

from collections.abc import Iterator

from ddprepro.check import model_evidence
from ddprepro.check.replicas.group_by_model import first_job_events
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import ProcessGroupInitialized, TrainedInEvalMode
from ddprepro.text import format_ranks, join_with_limit


def find(recording: Recording) -> Iterator[RuleResult]:
    events = [logged.event for _, logged in first_job_events(recording, TrainedInEvalMode)]
    if not events:
        return
    first = min(events, key=lambda event: (event.step, event.ddp.rank))
    ranks = {event.ddp.rank for event in events}
    is_everywhere = ranks >= {event.rank for event in recording.events_of(ProcessGroupInitialized)}
    message = f"After an evaluation, step {first.step} trained the model in eval mode, on {format_ranks(ranks)}."
    evidence = [f"Layers that were still in eval mode: {join_with_limit(first.layers, 4, first.count)}"]
    location = location_of(first.position)
    yield RuleResult(message, location, evidence, suspect_ranks=[] if is_everywhere else sorted(ranks))


RULE = Rule(
    kind="advice",
    title="Training continues in eval mode after an evaluation",
    fix="Call `train()` on the model after each evaluation.",
    checks="train and eval mode",
    needs=model_evidence.MODULE_MODES,
    example="""\
trained_in_eval_mode at train.py:19
  After an evaluation, step 42 trained the model in eval mode, on ranks 0-1.
  Layers that were still in eval mode: 1 (BatchNorm1d), 2 (Dropout)
  Fix: Call `train()` on the model after each evaluation.""",
)
