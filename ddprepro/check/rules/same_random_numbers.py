from collections.abc import Iterator
from itertools import chain, islice

from ddprepro.check import required_evidence
from ddprepro.check.replicas.divergence_search import is_data_parallel
from ddprepro.check.replicas.group_by_model import peers
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import Frame, RngStates, TrainingEpoch, WorkerUsedRng


def _is_shared(generator: str, ranks: list[RngStates]) -> bool:
    states = {one.states.get(generator) for one in ranks}
    return len(states) == 1 and None not in states


def _in_the_steps(recording: Recording) -> Iterator[tuple[str, Frame | None, bool]]:
    """The evidence, the line, and whether the generator is torch's."""
    for series in required_evidence.steps_of_draws(recording):
        first = series[0][0]
        if shared := [name for name in first.states if all(_is_shared(name, ranks) for ranks in series)]:
            is_torchs = any(name.startswith("torch") for name in shared)
            why = f"{len(series)} steps each drew from {' and '.join(shared)}, and left every rank the same state"
            yield why, (first.seeded_at if is_torchs else None) or first.position, is_torchs


def _in_the_workers(recording: Recording) -> Iterator[tuple[str, Frame | None, bool]]:
    seeds = {
        (seen.node, seen.event.rank_pid, seen.event.given_seed): seen.event.seed
        for seen in recording.seen(WorkerUsedRng)
    }
    for ranks in peers(recording, TrainingEpoch):
        drawn = {seeds.get((*seen.origin, seen.event.worker_seed or 0)) for seen in ranks}
        if len(drawn) == 1 and None not in drawn and is_data_parallel(recording, ranks[0].event):
            seeded_at = next((one.seeded_at for one in recording.of(RngStates)), None)
            why = "the training loader's workers draw from torch, and have the same seed on every rank"
            yield why, seeded_at or ranks[0].event.position, True


def find(recording: Recording) -> Iterator[RuleResult]:
    for why, position, is_torchs in islice(chain(_in_the_steps(recording), _in_the_workers(recording)), 1):
        message = "training draws random numbers, and every rank draws the same"
        yield RuleResult(message, location_of(position), [why], "same_noise" if is_torchs else None)


RULE = Rule(
    id="same_random_numbers",
    kind="advice",
    title="Every rank draws the same random numbers in training",
    explanation="""\
One seed on every rank is harmless until training draws from it. Then the ranks share their dropout masks, noise and
augmentations, and more ranks bring less variety than they should. That matters little for dropout, and much for a
diffusion model's noise or a GAN's. It is right where the ranks must agree, as on a batch that each takes a slice of.

The global generators of torch, NumPy and Python are compared in the ranks, and torch's in a DataLoader's workers.
The line is that of the latest `torch.manual_seed`, or else of the step.""",
    fix="Seed with the rank added, once the data is split and the model is built.",
    checks="random numbers",
    needs=required_evidence.DRAWS,
    cases=("same_noise",),
    example="""\
same_random_numbers at train.py:5
  training draws random numbers, and every rank draws the same
  5 steps each drew from torch, and left every rank the same state
  Case: same_noise
  Fix: ...""",
    find=find,
)
