"""The learning rate schedule reached zero with at least a tenth of the job's steps still to run.

Those steps did not change the weights. ddprepro cannot see why the schedule was too short. A common cause is that its
length is divided by the world size twice. For example, Accelerate already steps a prepared scheduler once for each
rank.
"""

from collections import defaultdict
from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.replicas.divergence_cause import step_inputs
from ddprepro.check.replicas.group_by_model import first_job_events, model_key
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import Hyperparameter, WeightChecksums

_MIN_ZERO_STEPS = 4
_MIN_ZERO_FRACTION = 0.1  # of all steps


def find(recording: Recording) -> Iterator[RuleResult]:
    rates_by_model: dict[str, dict[int, list[Hyperparameter]]] = defaultdict(lambda: defaultdict(list))
    for _, logged in first_job_events(recording, WeightChecksums):
        if rate := step_inputs(logged.event).settings.get("lr"):
            rates_by_model[model_key(logged.event)][logged.event.step].append(rate)
    for by_step in rates_by_model.values():
        last = max(by_step)
        nonzero_steps = [step for step, rates in by_step.items() if any(rate.values != ["0"] for rate in rates)]
        last_nonzero = max(nonzero_steps, default=last)
        first_zero = min((step for step in by_step if step > last_nonzero), default=last)
        zero_rate = by_step[first_zero][0]
        if last - first_zero >= max(_MIN_ZERO_STEPS, last * _MIN_ZERO_FRACTION) and zero_rate.by_scheduler:
            message = f"The scheduler set the learning rate to 0 by step {first_zero}. It was still 0 at step {last}."
            yield RuleResult(message, location_of(zero_rate.set_at))
            return


RULE = Rule(
    kind="advice",
    title="The learning rate reaches zero long before training ends",
    checks="learning rate schedule",
    needs=required_evidence.CHECKED_STEP,
    example="""\
learning_rate_ran_out at train.py:16
  The scheduler set the learning rate to 0 by step 7. It was still 0 at step 12.""",
)
