"""A step after which two ranks' weights differ, and which of its inputs differed."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from ddprepro.check.replicas.group_by_model import model_of
from ddprepro.check.replicas.weight_diff import Pair
from ddprepro.probe.protocol import StepInputs, WeightChecksums
from ddprepro.text import some_of

Cause = Literal["outside", "unreduced", "changed_after_reduction", "fewer_steps", "weights", "state"]
_STEPS_REMEMBERED = 128
_NO_INPUTS = StepInputs("", {})


def inputs_of(weights: WeightChecksums) -> StepInputs:
    return weights.inputs or _NO_INPUTS


@dataclass(frozen=True)
class Drift:
    pair: Pair
    last_equal: int  # the step of the sample before, or 0
    was_bit_equal: bool  # then; otherwise they differed by rounding

    @property
    def model(self) -> str:
        return model_of(self.pair.ours)

    @property
    def inputs(self) -> tuple[StepInputs, StepInputs]:
        return inputs_of(self.pair.ours), inputs_of(self.pair.theirs)

    @property
    def is_exact(self) -> bool:
        return self.last_equal + 1 == self.pair.ours.step

    @cached_property
    def gradients(self) -> list[str]:
        """The parameters whose gradients differ."""
        return self.pair.differing_in(*(one.gradients for one in self.inputs))

    @cached_property
    def before(self) -> list[str]:
        """Those that differed before the step."""
        return self.pair.differing_in(*(one.before for one in self.inputs))

    @property
    def state(self) -> list[str]:
        """The keys of the optimizer's state that differed before it."""
        ours, theirs = self.inputs
        keys = sorted({*ours.state, *theirs.state}) if ours.before and theirs.before else []
        return [key for key in keys if ours.state.get(key) != theirs.state.get(key)]

    @property
    def is_unreduced(self) -> bool:
        """Gradients that agree were averaged in some other way."""
        ours, theirs = self.pair.ours.unreduced, self.pair.theirs.unreduced
        return bool(ours and theirs and ours.gradients != theirs.gradients)

    @property
    def is_outside(self) -> bool:
        if self.pair.ours.ddp.kind == "loose":
            return bool(self.gradients)
        late = set(self.pair.layout.late.split("\n"))
        if late.issuperset(self.pair.differing) and (self.gradients or not self.pair.ours.inputs):
            return True
        # Clipping by the norm passes their difference on to the other gradients.
        return not late.isdisjoint(self.gradients) and not self.is_unreduced

    @property
    def has_other_writes(self) -> bool:
        ours, theirs = self.inputs
        return ours.loaded_weights != theirs.loaded_weights or ours.writes != theirs.writes

    @property
    def _were_weights_changed_between(self) -> bool:
        ours = self.inputs[0]
        if self.has_other_writes:
            return True
        # An equal momentum shows that the gradients were equal in the steps that were not sampled.
        is_recent = self.pair.ours.step - self.last_equal <= _STEPS_REMEMBERED
        has_equal_momentum = bool(ours.state.keys() - {"step"}) and not self.state
        return is_recent and has_equal_momentum and self._is_the_rest_equal and self.has_equal_rates

    @property
    def has_equal_settings(self) -> bool:
        ours, theirs = ({key: one.values for key, one in inputs.settings.items()} for inputs in self.inputs)
        return ours == theirs

    @property
    def _is_the_rest_equal(self) -> bool:
        return self.has_equal_settings and not self.gradients

    @property
    def has_equal_rates(self) -> bool:
        """In every step so far."""
        ours, theirs = self.inputs
        return math.isclose(ours.rates, theirs.rates, rel_tol=1e-7)

    @cached_property
    def cause(self) -> Cause | None:
        ours, theirs = self.inputs
        if ours.reductions != theirs.reductions and self.pair.ours.ddp.kind == "ddp":
            return "fewer_steps"  # so their inputs are not of the same step
        if self.is_outside:
            return "outside"
        if self.is_unreduced:
            return "unreduced"
        # After rounding, the weights and the state differ before every step, whatever else goes wrong.
        is_news = self.is_exact and (self.was_bit_equal or self._is_the_rest_equal)
        if self.before and (is_news or self._were_weights_changed_between):
            return "weights"
        if self.state and (is_news or ours.loaded_state != theirs.loaded_state):
            return "state"
        return "changed_after_reduction" if self.gradients and ours.is_reduced and theirs.is_reduced else None

    @property
    def message(self) -> str:
        ours, theirs = self.pair.ours, self.pair.theirs
        return f"parameters differ between ranks {ours.ddp.rank} and {theirs.ddp.rank} after step {ours.step}"

    @property
    def measurement(self) -> list[str]:
        lines = [f"differing: {some_of(self.pair.differing)}", self.pair.describe_size()]
        if self.last_equal and not self.is_exact:
            lines.append(f"they were last seen to agree after step {self.last_equal}")
        return lines
