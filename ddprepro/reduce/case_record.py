"""Describes a Program and its failure in the terms of case.toml."""

import re
import signal
from pathlib import Path
from typing import Any

from ddprepro.catalog.case import Case, Script
from ddprepro.catalog.case_toml_schema import CaseRecord, Requirements
from ddprepro.masking import MASK
from ddprepro.reduce.marks import SCRATCH_FOLDER
from ddprepro.reduce.privacy import Scrubber
from ddprepro.reduce.program import SCRIPT, Program
from ddprepro.reduce.symptom import Symptom, Target

_MAX_MESSAGE_CHARACTERS = 240
_ABSOLUTE_FOLDER = re.compile(r"(?<![\w.:/*-])/(?:[\w.~+-]+/)+")  # It is another one on another machine.


def launch_keys(program: Program) -> dict[str, Any]:
    """Return the keys that say how the program is started."""
    keys: dict[str, Any] = {
        "launcher": program.launcher,
        "ranks": program.ranks,
        "cells": program.cells,
        "args": program.args,
        "steps": program.steps,
        "env": program.env,
    }
    if not program.uses_gpus:
        keys |= {"device": "cpu", "why_cpu": "The failure was seen on the CPU."}
    return {key: value for key, value in keys.items() if value} | (
        {} if program.rendezvous_env else {"rendezvous_env": False}
    )


def as_case(program: Program, folder: Path) -> Case:
    """Return a case that starts the program in a folder with the probe of `check`, whatever its failure is."""
    expect = [{"kind": "finding", "rule": "job_failed"}]
    record = CaseRecord.model_validate({"title": "trial", "expect": expect} | launch_keys(program))
    script = Script(
        "broken",
        folder / SCRIPT,
        "",
        program.launcher,
        program.cells,
        None,
        Requirements(),
        program.ranks,
        program.args,
        program.env,
    )
    return Case(folder, record, [script])


def _message_pattern(message: str, target: Target, scrubber: Scrubber) -> str:
    """Return a regular expression for the first line of a message, without the parts that change or are private."""
    line = next(iter(message.splitlines()), "")
    line = _ABSOLUTE_FOLDER.sub(MASK, scrubber.text(SCRATCH_FOLDER.sub(MASK, line), MASK))
    public = target.variable_text.sub(MASK, line)[:_MAX_MESSAGE_CHARACTERS]
    parts = (re.sub(r"([\\.^$*+?{}\[\]|()])", r"\\\1", part) for part in re.split(r"\*{2,}", public))
    return ".*".join(filter(None, parts)) or ".*"


def expectation(symptom: Symptom, target: Target, scrubber: Scrubber) -> dict[str, Any]:
    """Return the [[expect]] table that accepts what was seen."""
    if symptom.kind == "finding":
        return {"kind": "finding", "rule": symptom.rule}
    if symptom.kind == "hang":
        return {"kind": "hang", "calls": sorted({call for call, _ in symptom.places})}
    pattern = _message_pattern(symptom.message or "", target, scrubber)
    role = {"role": symptom.role if symptom.role != "helper" else "launcher"}
    if symptom.kind == "error":
        return {"kind": "error", "type": symptom.name, "message": pattern} | role
    returncode = symptom.failure.process.returncode or 1 if symptom.failure else 1
    ending = {"status": returncode} if returncode > 0 else {"signal": signal.Signals(-returncode).name}
    return {"kind": "exit"} | ending | ({"stderr": pattern} if target.symptom.message else {}) | role
