"""Telling a message that was printed from a line of source code that holds its words."""

import re

_REACH = 400
# What follows one of these is a printed message or a new frame, whatever came before.
_PRINTED = re.compile(r"""(?<=[a-z])(?:Error|Exception)[*` ]{0,3}:|what\(\):|File \\?["\u201c]""")
_QUOTE = r"""\\?["'\u201c\u2018\u2019]"""
_UNQUOTED = r"""[^"'\u201c\u201d\u2018\u2019]*"""
_MARGIN = r"[-> \d\u2502\u2771]{0,200}"
_CALL = re.compile(rf"(?:raise ?[\w.]{{1,80}}|print|warn|warning|error|info)\({_MARGIN}[rf]?{_QUOTE}")
_OPERATOR = r"\b(?:if|elif|and|or|assert) \(?|\w \+?= \(?|== |match="
_LINE_NUMBER = r" \d{1,6}[ \u2502]{4,80}"  # in mid-line, where the newlines were lost
_OPERAND = re.compile(rf"(?:{_OPERATOR}|{_LINE_NUMBER})[rf]?{_QUOTE}{_UNQUOTED}$")
# IPython and rich put a line number before each line of source; pytest and Python indent it.
_SOURCE_LINE = re.compile(rf"(?:[-> \u2502\u2771]*\d+[ \u2502]+| {{4,}})(?:#|[rf]?{_QUOTE}(?!\w+{_QUOTE}: ))")
# A warning shows only the first line of its call, which may leave a bracket open for good.
_WARNING_CALL = re.compile(r"^  (?:warnings\.)?warn\(.*\n", re.MULTILINE)


def is_echo(text: str, index: int) -> bool:
    before = _WARNING_CALL.split(text[max(0, index - _REACH) : index])[-1]
    unwrapped = before.replace("\n", "")
    since_printed = _PRINTED.split(unwrapped)[-1]
    if any(_is_open(since_printed[call.start() :]) for call in _CALL.finditer(since_printed)):
        return True
    line = before.rpartition("\n")[2]
    return bool(_OPERAND.search(since_printed) or (_SOURCE_LINE.match(line) and not _PRINTED.search(line)))


def _is_open(call: str) -> bool:
    return call.count("(") > call.count(")")
