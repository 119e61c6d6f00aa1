"""Telling a message that a program printed from the same words in a line of source code, as a traceback shows it."""

import re

_CONTEXT_CHARS = 400
# Text after one of these is a printed message or a new frame, whatever came before.
_OUTPUT_START = re.compile(r"""(?<=[A-Za-z])(?:Error|Exception)[*` ]{0,3}:|what\(\):|File \\?["\u201c]""")
_QUOTE = r"""\\?["'\u201c\u2018\u2019]"""
_NO_QUOTES = r"""[^"'\u201c\u201d\u2018\u2019]*"""
_MARGIN = r"[-> \d\u2502\u2771]{0,200}"
_CALL_WITH_STRING = re.compile(rf"(?:raise ?[\w.]{{1,80}}|print|warn|warning|error|info)\({_MARGIN}[rf]?{_QUOTE}")
_OPERATOR = r"\b(?:if|elif|and|or|assert) \(?|\w \+?= \(?|== |match="
_LINE_NUMBER = r" \d{1,6}[ \u2502]{4,80}"  # in the middle of a line, if the newlines were lost
_STRING_OPERAND = re.compile(rf"(?:{_OPERATOR}|{_LINE_NUMBER})[rf]?{_QUOTE}{_NO_QUOTES}$")
# IPython and rich put a line number before each line of source code. pytest and Python indent it.
_SOURCE_LINE = re.compile(rf"(?:[-> \u2502\u2771]*\d+[ \u2502]+| {{4,}})(?:#|[rf]?{_QUOTE}(?!\w+{_QUOTE}: ))")
_SHELL_TRACE = re.compile(r"\++ \w[^|]*['\"]")  # a quoted argument of a command that `set -x` prints
# Python prints only the first line of a call to warn(), so its bracket may never be closed.
_WARNING_CALL = re.compile(r"^  (?:warnings\.)?warn\(.*\n", re.MULTILINE)


def is_quoted_source(text: str, index: int) -> bool:
    """Return True if the index is inside a string or a comment in a line of source code."""
    before = _WARNING_CALL.split(text[max(0, index - _CONTEXT_CHARS) : index])[-1]
    since_output = _OUTPUT_START.split(before.replace("\n", ""))[-1]
    calls = (since_output[call.start() :] for call in _CALL_WITH_STRING.finditer(since_output))
    if any(call.count("(") > call.count(")") for call in calls):
        return True
    line = before.rpartition("\n")[2]
    if _SHELL_TRACE.match(line):
        return True
    return bool(_STRING_OPERAND.search(since_output) or (_SOURCE_LINE.match(line) and not _OUTPUT_START.search(line)))
