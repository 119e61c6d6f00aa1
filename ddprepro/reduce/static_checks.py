"""Rejects a version of the program without a trial, if its source shows that it is no good."""

import ast
import functools
import re

from pyflakes import checker, messages

from ddprepro.reduce.marks import marks_in
from ddprepro.reduce.program import Program
from ddprepro.reduce.symptom import Target


@functools.lru_cache(256)
def _undefined_names(text: str) -> frozenset[str] | None:
    """Return the names that a file uses and never defines, or None if this Python cannot parse the file."""
    try:
        found = checker.Checker(ast.parse(text)).messages
    except (SyntaxError, ValueError):
        return None
    return frozenset(message.message_args[0] for message in found if isinstance(message, messages.UndefinedName))


def _defines(program: Program, name: str) -> bool:
    definition = re.compile(rf"\b(?:def|class) {name}\b|\.{name} =[^=]")
    return any(map(definition.search, program.files.values()))


def is_worth_a_trial(candidate: Program, best: Program, target: Target) -> bool:
    """Return False if the candidate has lost a place of the failure, or is not valid code.

    It must also still define what the error's message names. Without its method `generate`, a model would still give
    "no attribute 'generate'", but for another reason.
    """
    if marks_in(candidate) != marks_in(best):
        return False
    quoted = re.findall(r"'([A-Za-z_]\w*)'", target.symptom.message or "")
    if any(_defines(best, name) and not _defines(candidate, name) for name in quoted):
        return False
    known = list(map(_undefined_names, best.files.values()))
    if None in known:
        return True
    allowed = frozenset[str]().union(*filter(None, known))
    return all(names is not None and names <= allowed for names in map(_undefined_names, candidate.files.values()))
