"""The diff between the broken script of a case and one of its fixes."""

import difflib
import os
import shlex

from ddprepro.catalog.case import Case, Script
from ddprepro.catalog.case_files import read_text
from ddprepro.errors import UsageError
from ddprepro.masking import Masker
from ddprepro.text import printable

_MAX_LINES = 40_000  # of both files together, because the time of a diff can grow with the square of their length
_MAX_REPORTED_LINES = 400
_MAX_REPORTED_LINE_CHARACTERS = 500


def script_diff(broken: Script, fixed: Script, masker: Masker | None = None) -> list[str]:
    """Return the diff of the two scripts, or of each file that the fix replaces. `masker` is given each whole file."""
    folder = broken.path.parent
    pairs = [(broken.path, fixed.path)]
    if changed := fixed.changed_files:
        paths = (path for path in sorted(changed.rglob("*")) if path.is_file() and path.suffix != ".pyc")
        pairs += [(folder / path.relative_to(changed), path) for path in paths]
    lines: list[str] = []
    for pair in pairs:
        old_name, new_name = (str(path.relative_to(folder)) for path in pair)
        try:
            texts = [read_text(path) if path.exists() else "" for path in pair]
        except UsageError:
            if pair is pairs[0]:
                raise
            lines.append(f"{new_name} replaces {old_name}, and cannot be shown as text")
            continue
        old, new = (text.splitlines() for text in texts)
        if len(old) + len(new) > _MAX_LINES and old != new:
            lines.append(f"{new_name} replaces {old_name}, and is too long to be shown")
        elif old != new:
            if masker:
                old, new = (masker.text(text, keep_lines=True).splitlines() for text in texts)
            lines += difflib.unified_diff(old, new, old_name, new_name, lineterm="")
    return lines


def _launch_settings(script: Script) -> list[str]:
    """Return lines that describe how a script is launched. A fix can change these instead of the source."""
    settings = {
        "launcher": script.launcher,
        "cells": "; ".join(script.cells or []),
        "arguments": shlex.join(script.args),
        "variables": shlex.join(f"{name}={value}" for name, value in script.env.items()),
        "/dev/shm": script.shm_size,
        "ranks": script.ranks or "as many as --gpus",
    }
    return [f"{name}: {value}" for name, value in settings.items() if value]


def launch_diff(broken: Script, fixed: Script) -> list[str]:
    """Return the launch settings that the fix changes, as lines that start with "-" or "+"."""
    return [line for line in difflib.ndiff(_launch_settings(broken), _launch_settings(fixed)) if line[0] in "+-"]


def reported_diff(case: Case) -> list[str]:
    """Return the diff of the recommended fix as a report holds it: with its secrets masked, and of a limited size."""
    if not (fix := case.recommended_fix):
        return []
    broken = case.scripts[0]
    masker = Masker([*broken.args, *fix.args, *map("=".join, [*broken.env.items(), *fix.env.items()])], os.environ)
    try:
        lines = [*map(masker.text, launch_diff(broken, fix)), *script_diff(broken, fix, masker)]
    except (UsageError, OSError):  # Python can run a script that is not UTF-8, so this does not fail the case.
        return ["The scripts cannot be shown as text"]
    if len(lines) > _MAX_REPORTED_LINES:
        lines[_MAX_REPORTED_LINES:] = [f"{len(lines) - _MAX_REPORTED_LINES} more lines are not shown"]
    return [printable(line[:_MAX_REPORTED_LINE_CHARACTERS]) for line in lines]
