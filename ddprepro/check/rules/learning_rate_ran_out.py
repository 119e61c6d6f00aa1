from collections import defaultdict
from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.replicas.divergence_cause import inputs_of
from ddprepro.check.replicas.group_by_model import model_of, of_the_first_job
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import Hyperparameter, WeightChecksums

_MIN_STEPS = 4
_LEAST_SHARE = 0.1  # of the run


def find(recording: Recording) -> Iterator[RuleResult]:
    rates: dict[str, dict[int, list[Hyperparameter]]] = defaultdict(lambda: defaultdict(list))
    for _, seen in of_the_first_job(recording, WeightChecksums):
        if rate := inputs_of(seen.event).settings.get("lr"):
            rates[model_of(seen.event)][seen.event.step].append(rate)
    for by_step in rates.values():
        last = max(by_step)
        moving = max(
            (step for step, ranks in by_step.items() if any(one.values != ["0"] for one in ranks)), default=last
        )
        first = min((step for step in by_step if step > moving), default=last)
        if last - first >= max(_MIN_STEPS, last * _LEAST_SHARE) and by_step[first][0].by_scheduler:
            message = (
                f"the scheduler had brought the learning rate to 0 by step {first}, and it was still 0 at step {last}"
            )
            yield RuleResult(message, location_of(by_step[first][0].set_at))
            return


RULE = Rule(
    id="learning_rate_ran_out",
    kind="advice",
    title="The learning rate is zero for the end of the run",
    explanation="""\
The schedule ended a tenth of the run or more before the training did, so those steps changed nothing. Why is not seen.
With several ranks, a schedule's length is easily divided by their number twice: Accelerate, for one, steps a prepared
scheduler once for each rank.""",
    checks="the learning rate",
    needs=required_evidence.SAMPLED_STEP,
    example="""\
learning_rate_ran_out at train.py:16
  the scheduler had brought the learning rate to 0 by step 7, and it was still 0 at step 12""",
    find=find,
)
