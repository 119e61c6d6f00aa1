"""Marks the statements at which the failure occurs, so that they can be recognised after any rewriting.

A mark is a comment at the end of the statement. It moves with the statement, and is deleted with it.
"""

import contextlib
import functools
import io
import re
import tokenize

from ddprepro.probe.protocol import NOTEBOOK_CELL_PREFIX
from ddprepro.reduce.program import SCRIPT, Program

MARK = re.compile(r"# ddprepro mark (\d+)")
CELL_START = "# %%"
SCRATCH_FOLDER = re.compile(r"[^\s\"']*/ddp\w{8}/(?:case/)?")  # A traceback inside a message has whole paths.
_NO_CODE = (tokenize.NL, tokenize.COMMENT, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER)


@functools.lru_cache(64)
def logical_lines(text: str) -> list[range]:
    """Return the line numbers of each simple statement, and of each header of a compound statement."""
    spans: list[range] = []
    start = None
    with contextlib.suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(io.StringIO(text).readline):
            if token.type == tokenize.NEWLINE and start:
                spans.append(range(start, token.start[0] + 1))
                start = None
            elif token.type not in _NO_CODE:
                start = start or token.start[0]
    return spans


def _statement_end(program: Program, file: str, line: int) -> tuple[str, int] | None:
    """Return the file and the index of the last line of the statement at a location, if it is in the program."""
    file = SCRATCH_FOLDER.sub("", file)
    if file.startswith(NOTEBOOK_CELL_PREFIX) and not program.cells:
        lines = program.files[SCRIPT].split("\n")
        starts = [0, *(number for number, text in enumerate(lines, 1) if text.startswith(CELL_START))]
        ends = [*(start - 1 for start in starts[1:]), len(lines)]
        # IPython gives no number to an empty cell.
        offsets = [start for start, end in zip(starts, ends, strict=True) if "".join(lines[start:end]).strip()]
        cell = max(int(file.removeprefix(NOTEBOOK_CELL_PREFIX)[:-1]), 1)
        file, line = SCRIPT, line + (offsets[cell - 1] if cell <= len(offsets) else len(lines))
    span = next((span for span in logical_lines(program.files.get(file, "")) if line in span), None)
    return (file, span[-1] - 1) if span else None


def mark_at(program: Program, file: str, line: int) -> int | None:
    """Return the mark of the statement at a location: 0 if it has none, and None if it is not in the program."""
    if not (end := _statement_end(program, file, line)):
        return None
    mark = MARK.search(program.files[end[0]].split("\n")[end[1]])
    return int(mark[1]) if mark else 0


def marks_in(program: Program) -> set[int]:
    return {int(number) for text in program.files.values() for number in MARK.findall(text)}


def with_mark(program: Program, file: str, line: int) -> Program:
    """Return the program with a new mark on the statement at a location, unless that statement has one."""
    end = _statement_end(program, file, line)
    if not end or mark_at(program, file, line):
        return program
    lines = program.files[end[0]].split("\n")
    lines[end[1]] += f"  # ddprepro mark {len(marks_in(program)) + 1}"
    return program.with_files({end[0]: "\n".join(lines)})


def replace_marks(text: str, comments: dict[int, str]) -> str:
    """Replace each mark with a comment for the reader, or remove it."""

    def comment(mark: re.Match[str]) -> str:
        return f"  # {comments[int(mark[1])]}" if int(mark[1]) in comments else ""

    return re.sub(rf" *{MARK.pattern}", comment, text)
