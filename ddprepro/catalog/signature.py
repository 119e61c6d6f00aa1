"""The schema of the [signature] table in case.toml, which says how to recognise a failure in a log.

docs/diagnose.md describes each key.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

Confidence = Literal["certain", "likely", "possible"]
JobLauncher = Literal["torchrun", "deepspeed", "accelerate", "lightning", "spawn", "mpirun", "srun"]

PLACEHOLDER = re.compile(r"(\{n\}|\{name\}|\{\.\.\.\})")
_MIN_PHRASE_LETTERS = 3
_MIN_MESSAGE_LETTERS = 8


def uncertainty(confidence: Confidence) -> int:
    """Return a sort key that puts the highest confidence first."""
    return get_args(Confidence).index(confidence)


def slow_check(check: Callable[[str], None]) -> AfterValidator:
    """Return a validator that calls `check`, except for a trusted record such as a built-in one."""

    def validate(text: str, info: ValidationInfo) -> str:
        if not (info.context and info.context["trusted"]):
            check(text)
        return text

    return AfterValidator(validate)


def _check_phrase(min_letters: int, text: str) -> None:
    """Reject unknown placeholders, and phrases that are too short to search for."""
    literal = PLACEHOLDER.sub("{}", text)
    if unknown := re.search(r"\{[\w.]+\}", literal):
        raise ValueError(f"{unknown[0]} is not a placeholder; use {{n}}, {{name}} or {{...}}")
    if not re.search(rf"(?:[A-Za-z][^A-Za-z{{]*){{{min_letters}}}", literal):
        raise ValueError(f"'{text}' is too short; give at least {min_letters} letters with no placeholder between")


def _validate_signal(name: str) -> str:
    """Check only the form of a signal's name. Windows has no SIGKILL, but may read a log that mentions it."""
    if not re.fullmatch(r"SIG[A-Z]+", name):
        raise ValueError(f"'{name}' is not a signal name such as 'SIGABRT'")
    return name


STRING_OR_LIST = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Phrases = Annotated[list[Annotated[str, slow_check(partial(_check_phrase, _MIN_PHRASE_LETTERS))]], STRING_OR_LIST]
Messages = Annotated[list[Annotated[str, slow_check(partial(_check_phrase, _MIN_MESSAGE_LETTERS))]], STRING_OR_LIST]
ExampleLogs = Annotated[list[str], STRING_OR_LIST, Field(min_length=1)]


class TomlTable(BaseModel):
    """The base class for every table in case.toml. It rejects unknown keys, and values of the wrong type."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, defer_build=True)


class SignatureRule(TomlTable):
    """An error message, and what its traceback must or must not contain. Any one phrase of a list is enough.

    `may_follow` is True for a message that can also be the result of another failure.
    """

    message: Annotated[Messages, Field(min_length=1)]
    confidence: Confidence
    supported_by: Phrases = []
    raised_in: Phrases = []
    nearby: Phrases = []
    unsupported: Confidence | None = None
    ruled_out_by: Phrases = []
    may_follow: bool = False

    @model_validator(mode="after")
    def _require_support_phrases(self) -> "SignatureRule":
        if self.unsupported and not (self.supported_by or self.raised_in or self.nearby):
            raise ValueError("'unsupported' needs 'supported_by' or 'raised_in' or 'nearby'")
        return self


class CauseEvidence(TomlTable):
    """Phrases that show which of the numbered causes on a page apply, with an example log that tests them."""

    numbers: Annotated[list[Annotated[int, Field(ge=1)]], Field(min_length=1)]
    message: Phrases = []
    supported_by: Phrases = []
    must_match: ExampleLogs

    @model_validator(mode="after")
    def _require_phrases(self) -> "CauseEvidence":
        if not (self.message or self.supported_by):
            raise ValueError("give 'message', 'supported_by' or both")
        return self


class Signature(TomlTable):
    """The messages and signals by which a failure is recognised, with example logs that test them.

    `details` selects the parser that extracts values, such as device names, from the error message.
    """

    rules: list[SignatureRule] = []
    signals: dict[Annotated[str, AfterValidator(_validate_signal)], Confidence] = {}
    ruled_out_by: Phrases = []
    last_frame: Phrases = []
    replaces: Annotated[list[str], STRING_OR_LIST] = []
    tell_apart: str = ""
    causes: list[CauseEvidence] = []
    usual_cause: int | None = Field(default=None, ge=1)
    launcher_fix: dict[JobLauncher, str] = {}
    details: Literal["devices", "gpu_memory", "collectives", "shape", "first_collective"] | None = None
    must_match: ExampleLogs
    must_not_match: ExampleLogs

    def fix_for(self, launcher: JobLauncher | None) -> str:
        """Return the fix for one launcher as one line, or an empty string if that launcher has no fix of its own."""
        return " ".join(self.launcher_fix.get(launcher, "").split()) if launcher else ""
