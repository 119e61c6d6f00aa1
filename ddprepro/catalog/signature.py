"""The schema of a record's [signature] table. docs/diagnose.md describes it for users."""

import re
from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

Confidence = Literal["certain", "likely", "possible"]

PLACEHOLDER = re.compile(r"(\{n\}|\{name\}|\{\.\.\.\})")
_SEARCHABLE = re.compile(r"(?:[A-Za-z][^A-Za-z{]*){3}")
_DISTINCTIVE = re.compile(r"(?:[A-Za-z][^A-Za-z{]*){10}")
_STRICT = ConfigDict(extra="forbid", frozen=True, strict=True, defer_build=True)


def doubt(confidence: Confidence) -> int:
    return get_args(Confidence).index(confidence)


def is_trusted(info: ValidationInfo) -> bool:
    return bool(info.context and info.context["trusted"])


def _check_phrase(text: str) -> None:
    fixed_text = PLACEHOLDER.sub("{}", text)
    if unknown := re.search(r"\{[\w.]+\}", fixed_text):
        raise ValueError(f"{unknown[0]} is no placeholder; use {{n}}, {{name}} or {{...}}")
    if not _SEARCHABLE.search(fixed_text):
        raise ValueError(f"'{text}' is too short: a phrase needs 3 letters with no placeholder among them")


def _valid_phrase(text: str, info: ValidationInfo) -> str:
    if not is_trusted(info):
        _check_phrase(text)
    return text


def _valid_message(text: str, info: ValidationInfo) -> str:
    if not is_trusted(info):
        _check_phrase(text)
        if not _DISTINCTIVE.search(PLACEHOLDER.sub("{}", text)):
            raise ValueError(f"'{text}' is too short: a message needs 10 letters with no placeholder among them")
    return text


def _valid_signal(name: str) -> str:
    if not re.fullmatch(r"SIG[A-Z]+", name):  # not by this system's own list: Windows lacks SIGKILL, but may read a log
        raise ValueError(f"'{name}' is not a signal name such as 'SIGABRT'")
    return name


SignalName = Annotated[str, AfterValidator(_valid_signal)]
_one_or_many = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
_Phrase = Annotated[str, AfterValidator(_valid_phrase)]
Phrases = Annotated[list[_Phrase], _one_or_many]
Messages = Annotated[list[Annotated[str, AfterValidator(_valid_message)]], _one_or_many]
Logs = Annotated[list[str], _one_or_many, Field(min_length=1)]


class SignatureRule(BaseModel):
    """Each list holds alternatives: one phrase from it is enough."""

    model_config = _STRICT

    message: Annotated[Messages, Field(min_length=1)]
    confidence: Confidence
    supported_by: Phrases = []
    raised_in: Phrases = []
    unsupported: Confidence | None = None
    ruled_out_by: Phrases = []
    may_follow: bool = False

    @model_validator(mode="after")
    def _has_support_to_lack(self) -> "SignatureRule":
        if self.unsupported and not (self.supported_by or self.raised_in):
            raise ValueError("'unsupported' needs 'supported_by' or 'raised_in'")
        return self


class Signature(BaseModel):
    model_config = _STRICT

    rules: list[SignatureRule] = []
    signals: dict[SignalName, Confidence] = {}
    ruled_out_by: Phrases = []
    last_frame: Phrases = []
    tell_apart: str = ""
    details: Literal["devices", "gpu_memory", "collectives"] | None = None
    must_match: Logs
    must_not_match: Logs
