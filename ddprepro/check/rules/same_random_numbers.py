"""Using the same seed on every rank is harmless until the training steps draw random numbers.

From then on, all ranks use the same dropout masks, noise and augmentations, so more ranks add less variety than they
should. This matters little for dropout, but much for the noise of a diffusion model or a GAN. It is correct where the
ranks must agree, for example on a batch of which each rank takes a slice.

This rule compares the global RNG states of torch, NumPy and Python in the ranks, and torch's seed in the DataLoader
workers. The advice points to the latest `torch.manual_seed` call, or else to the optimizer step.
"""

from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.replicas.divergence_search import is_data_parallel
from ddprepro.check.replicas.group_by_model import events_by_model
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import RngStates, TrainingEpoch, WorkerUsedRng

_MESSAGE = "Every rank draws the same random numbers during training."


def _has_same_state(generator: str, ranks: list[RngStates]) -> bool:
    states = {event.states.get(generator) for event in ranks}
    return len(states) == 1 and None not in states


def _check_training_steps(recording: Recording) -> RuleResult | None:
    for steps in required_evidence.comparable_rng_states(recording):
        first = steps[0][0]
        if generators := [name for name in first.states if all(_has_same_state(name, ranks) for ranks in steps)]:
            names = " and ".join(generators)
            reason = f"In {len(steps)} steps that drew from {names}, every rank ended with the same RNG state."
            if any(name.startswith("torch") for name in generators):
                return RuleResult(_MESSAGE, location_of(first.seeded_at or first.position), [reason], "same_noise")
            return RuleResult(_MESSAGE, location_of(first.position), [reason])
    return None


def _check_dataloader_workers(recording: Recording) -> RuleResult | None:
    final_seeds = {
        (logged.node, logged.event.rank_pid, logged.event.given_seed): logged.event.seed
        for logged in recording.logged_events(WorkerUsedRng)
    }
    for ranks in events_by_model(recording, TrainingEpoch):
        seeds = {final_seeds.get((*logged.process_key, logged.event.worker_seed or 0)) for logged in ranks}
        if len(seeds) == 1 and None not in seeds and is_data_parallel(recording, ranks[0].event):
            seeded_at = next((event.seeded_at for event in recording.events_of(RngStates)), None)
            reason = "The training DataLoader's workers use torch's RNG, and they have the same seed on every rank."
            return RuleResult(_MESSAGE, location_of(seeded_at or ranks[0].event.position), [reason], "same_noise")
    return None


def find(recording: Recording) -> Iterator[RuleResult]:
    if result := _check_training_steps(recording) or _check_dataloader_workers(recording):
        yield result


RULE = Rule(
    kind="advice",
    title="Every rank draws the same random numbers during training",
    fix="After you have split the data and built the model, seed the RNG again with the rank added to the seed.",
    checks="random numbers across ranks",
    needs=required_evidence.RNG_STATES,
    cases=("same_noise",),
    example="""\
same_random_numbers at train.py:5
  Every rank draws the same random numbers during training.
  In 5 steps that drew from torch, every rank ended with the same RNG state.
  Case: same_noise
  Fix: ...""",
)
