"""This module finds why two replicas diverged, by comparing the inputs of the optimizer step on the two ranks."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from ddprepro.check.replicas.group_by_model import model_key
from ddprepro.check.replicas.weight_diff import ReplicaPair
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.probe.protocol import Frame, StepInputs, WeightChecksums
from ddprepro.text import join_with_limit

DivergenceCause = Literal[
    "start", "outside_ddp", "unreduced", "changed_after_reduction", "fewer_steps", "weights", "state"
]
_MAX_MOMENTUM_STEPS = 128  # After more steps than this, the momentum may no longer show an earlier gradient.


def step_inputs(weights: WeightChecksums) -> StepInputs:
    """Return the inputs of the step that produced these weights. They are empty in old recordings, which have none."""
    return weights.inputs or StepInputs("", {})


@dataclass(frozen=True)
class Divergence:
    """A checked step after which two replicas of a model differ."""

    pair: ReplicaPair
    last_equal_step: int  # the previous checked step, or 0 if there is none
    was_bitwise_equal: bool  # False if the replicas already differed by rounding errors at that step
    outlying_ranks: list[int]  # the ranks whose weights are not those of most ranks, if there is such a majority

    @property
    def model(self) -> str:
        return model_key(self.pair.first)

    @property
    def is_unwrapped(self) -> bool:
        """True if the parameters are in no DDP or FSDP wrapper."""
        return self.pair.first.ddp.kind == "loose"

    @property
    def inputs(self) -> tuple[StepInputs, StepInputs]:
        return step_inputs(self.pair.first), step_inputs(self.pair.second)

    @property
    def is_step_known(self) -> bool:
        """True if the previous step was checked too, so the replicas diverged in exactly this step."""
        return self.last_equal_step + 1 == self.pair.first.step

    @cached_property
    def differing_gradients(self) -> list[str]:
        """The names of the parameters whose gradients differ in this step."""
        return self.pair.compare_checksums(*(inputs.gradients for inputs in self.inputs))

    @cached_property
    def differing_before_step(self) -> list[str]:
        """The names of the parameters that already differed when this step began."""
        return self.pair.compare_checksums(*(inputs.before for inputs in self.inputs))

    @property
    def differing_state(self) -> list[str]:
        """The keys of the optimizer state that already differed when this step began."""
        first, second = self.inputs
        keys = sorted({*first.state, *second.state}) if first.before and second.before else []
        return [key for key in keys if first.state.get(key) != second.state.get(key)]

    @property
    def _is_unreduced(self) -> bool:
        """True if DDP did not reduce the gradients and they differ. Equal gradients were averaged in another way."""
        first, second = self.pair.first.unreduced, self.pair.second.unreduced
        return bool(first and second and first.gradients != second.gradients)

    @property
    def _is_outside_ddp(self) -> bool:
        """True if the divergence comes from parameters whose gradients no wrapper averages."""
        if self.is_unwrapped:
            return bool(self.differing_gradients)
        late_names = set(self.pair.layout.late.split("\n"))  # These were frozen or absent when DDP was built.
        only_late_differ = late_names.issuperset(self.pair.differing_names)
        if only_late_differ and (self.differing_gradients or not self.pair.first.inputs):
            return True
        # Clipping by the global norm spreads a difference in their gradients to all other gradients.
        return not late_names.isdisjoint(self.differing_gradients) and not self._is_unreduced

    @property
    def has_different_writes(self) -> bool:
        """True if the ranks differ in their load_state_dict calls or in-place writes since the last checked step."""
        first, second = self.inputs
        return first.loaded_weights != second.loaded_weights or first.writes != second.writes

    @property
    def _were_weights_changed_outside_steps(self) -> bool:
        # An equal momentum shows that the gradients were equal in the steps that were not checked.
        is_recent = self.pair.first.step - self.last_equal_step <= _MAX_MOMENTUM_STEPS
        has_equal_momentum = bool(self.inputs[0].state.keys() - {"step"}) and not self.differing_state
        were_steps_equal = is_recent and has_equal_momentum and self._is_update_equal and self.has_equal_lr_history
        return self.has_different_writes or were_steps_equal

    @property
    def has_equal_hyperparameters(self) -> bool:
        first, second = ({key: entry.values for key, entry in inputs.settings.items()} for inputs in self.inputs)
        return first == second

    @property
    def _is_update_equal(self) -> bool:
        """True if this step used the same gradients and hyperparameters on both ranks."""
        return self.has_equal_hyperparameters and not self.differing_gradients

    @property
    def has_equal_lr_history(self) -> bool:
        """True if the learning rates of all steps so far have the same sum on both ranks."""
        first, second = self.inputs
        return math.isclose(first.rates, second.rates, rel_tol=1e-7)

    @cached_property
    def cause(self) -> DivergenceCause | None:
        """The cause that the step's inputs show, or None if they show none.

        - "start": the replicas differed before the first step, and no wrapper had made them equal.
        - "fewer_steps": one rank skipped an optimizer step.
        - "outside_ddp": no wrapper averages the gradients of these parameters.
        - "unreduced": DDP did not reduce the gradients in this step.
        - "weights", "state": the weights or the optimizer state were changed outside a step.
        - "changed_after_reduction": the gradients were changed after DDP had averaged them.
        """
        first, second = self.inputs
        is_unsynchronized = not (self.pair.layout.is_broadcast or self.is_unwrapped)
        if is_unsynchronized and self.pair.first.step == 1 and self.differing_before_step:
            return "start"
        if first.reductions != second.reductions and self.pair.first.ddp.kind == "ddp":
            return "fewer_steps"  # The other inputs belong to different iterations, so they cannot be compared.
        if self._is_outside_ddp:
            return "outside_ddp"
        if self._is_unreduced:
            return "unreduced"
        # After a rounding error, the weights and the state differ before every step, whatever else goes wrong.
        first_differs_here = self.is_step_known and (self.was_bitwise_equal or self._is_update_equal)
        if self.differing_before_step and (first_differs_here or self._were_weights_changed_outside_steps):
            return "weights"
        if self.differing_state and (first_differs_here or first.loaded_state != second.loaded_state):
            return "state"
        is_reduced = first.is_reduced and second.is_reduced
        return "changed_after_reduction" if self.differing_gradients and is_reduced else None

    def describe(self) -> list[str]:
        """Return lines of evidence that say which parameters differ, by how much, and since when."""
        names = join_with_limit(self.pair.differing_names)
        lines = [f"Parameters that differ: {names}", self.pair.describe_difference()]
        if self.last_equal_step and not self.is_step_known:
            lines.append(f"They still agreed after step {self.last_equal_step}, the previous step that was checked.")
        return lines

    def as_result(
        self,
        position: Frame | None,
        *reasons: str,
        case: str | None = None,
        fix: str | None = None,
        suspect: int | None = None,
    ) -> RuleResult:
        """Return a rule's result that reports this divergence at a line of the user's code, with the given reasons."""
        first, second = self.pair.first, self.pair.second
        message = f"The parameters of ranks {first.ddp.rank} and {second.ddp.rank} differ after step {first.step}."
        evidence, ranks = [*self.describe(), *reasons], self.outlying_ranks or ([] if suspect is None else [suspect])
        return RuleResult(message, location_of(position), evidence, case, self.model, fix=fix, suspect_ranks=ranks)
