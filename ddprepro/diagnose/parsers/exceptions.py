"""Finding the Python and C++ exceptions and other error lines in a log, whether or not a signature matches them."""

import re
from dataclasses import dataclass
from itertools import chain

from ddprepro.diagnose.reading.ignore_source_lines import is_quoted_source
from ddprepro.diagnose.reading.log_window import LogWindow

_BY_NAME = re.compile(
    r"(?:Error(?<=[A-Za-z]Error)|Exception|Interrupt(?<=KeyboardInterrupt))(?=\**: |:?[ \t]*$|(?<=TaskError)\()", re.M
)
# Names such as StopIteration and socket.timeout are recognised by their layout: after a frame, and indented less.
_BY_LAYOUT = re.compile(
    r'^( *)  File "[^\n]{1,400}", line \d+, in [^\n]*\n(?:\1   [^\n]*\n){0,8}'
    r"\1(?P<name>(?:\w+\.)+\w+(?=: )|(?:\w+\.)*[A-Z][a-z]+[A-Z]\w+(?=: |$)|(?:\w+\.)+[A-Z]\w+$)",
    re.MULTILINE,
)
_CPP_EXCEPTION = re.compile(
    r"what\(\): |terminate called (?:without an active|after throwing (?!(?s:.{0,300})what\(\): ))"
)
_ARGPARSE_ERROR = re.compile(r"\.py: error: ")
_ERROR_LINE = re.compile(
    r"(?<![=\"'])(?:ERROR|FATAL|CRITICAL)\b(?<!_level: ERROR)|(?:[Ee]rror|[Ff]atal)(?::| #| in | while | executing )"
    r"|Assertion .{1,200} failed|Check failed: |Traceback \(most recent(?![^\n]*\n +File [^\n]*, line )|frame #\d+: "
    r"|MPI_ABORT|job killed|[Kk]ernel (?:crashed|died)|unable to launch|non-zero status|[Ll]oss is (?i:nan|inf)"
    r"|(?:[Rr]eturn|[Ee]xit|exited with) (?:code|status):? (?:= )?-?[1-9]"
    r"|: (?:command not found|No module named|No such file or directory|Permission denied)"
    r"|[\[<](?:[Ee]rror|[Ff]atal|[Cc]ritical)[\]>] "
    # NCCL traces each failed call. A healthy job prints such lines too, but only for its sockets as it shuts down.
    r"|NCCL INFO (?:init|group)\.cc:\d+ -> [1-6]\b"
)
# This matches a metric named "error", as in `val error: 0.03, loss 0.4`. No sentence follows its number.
_METRIC = re.compile(r"\[?[Ee]rror[]:] +\d{1,3}\.\d+(?:e-\d+)? ?%?(?:[ \t]*(?:$|[,;|(\[])|[ \t]+\w+[:= ] ?\d)", re.M)
_HARMLESS = re.compile(
    r"Unable to register cu\w+ factory|pip's dependency resolver|ld\.so: object|died, exit code: -15"
)
_METRIC_CLASS = re.compile(r"\w+: \d+\.\d")  # such as `MeanSquaredError: 0.3`
_DOTTED_NAME = re.compile(r" ?[\w.]+")
_WARNING_OR_TABLE = re.compile(r"[a-z]Warning: (?!.*(?:File |Traceback))|^ ?\d+ +\| [^:]*$")
_PYTHON_STATEMENT = re.compile(r"\b(?:raise|except|import|class) [\w.]*$")
_IGNORED_NOTICE = re.compile(r"Exception ignored (?:in|on|while)|Error in atexit|--- Logging error ---|support NumPy 2")
_FINALIZER_FRAME = "in _run_finalizers"  # multiprocessing prints a finalizer's exception, and then continues
_MAX_NAME_CHARS = 40
_MAX_MESSAGE_CHARS = 20_000
_MAX_HEADLINE_CHARS = 400
_CONTEXT_CHARS = 300
_MAX_ERRORS = 1024
_MAX_ERROR_LINES = 16


@dataclass(frozen=True)
class LoggedError:
    """One exception in a log. Its positions and spans refer to the normalized text of its window."""

    position: int
    headline: range  # the exception's type and the start of its message
    span: range  # the type and the whole message
    is_ignored: bool  # True if Python printed it and continued, as it does for an exception in a destructor
    is_cpp: bool
    cpp_type_position: int | None  # the line that gives the type of a C++ exception


def error_starts(text: str) -> list[int]:
    """Return the index of each exception in a text, in order."""
    starts = {match.start() for regex in (_BY_NAME, _CPP_EXCEPTION, _ARGPARSE_ERROR) for match in regex.finditer(text)}
    by_layout = (match.span("name") for match in _BY_LAYOUT.finditer(text))
    starts |= {start for start, end in by_layout if not _BY_NAME.search(text, start, end + 2)}
    return sorted(start for start in starts if _was_raised(text, start))


def _was_raised(text: str, start: int) -> bool:
    """Return False if an exception's name is only mentioned, in source code, a warning, a table or a metric.

    A name at the start of a line is never source code, even if the line above it has a bracket that is still open.
    """
    context = text[max(0, start - _CONTEXT_CHARS) : start]
    before = context.rpartition("\n")[2]
    is_metric = _METRIC_CLASS.match(text, start)
    if _DOTTED_NAME.fullmatch(before):
        return not is_metric or "File " in context
    is_mentioned = is_metric or _WARNING_OR_TABLE.search(before) or _PYTHON_STATEMENT.search(before)
    return not (is_mentioned or is_quoted_source(text, start))


def _line_end(text: str, index: int, limit: int) -> int:
    end = text.find("\n", index, limit)
    return limit if end < 0 else end


def _headline_end(text: str, start: int, end: int) -> int:
    """Return the end of an exception's second line, or of its first line if it has no message.

    The second line is included because a message may be wrapped, or may begin on the next line.
    """
    limit = min(end, start + _MAX_HEADLINE_CHARS)
    first_line_end = _line_end(text, start, limit)
    return _line_end(text, first_line_end + 1, limit) if ":" in text[start:first_line_end] else first_line_end


def _is_ignored(window: LogWindow, position: int, previous_start: int) -> bool:
    """Return True if Python printed the exception and continued. `previous_start` is the last error's text index."""
    header = window.text_index(window.traceback_at(position).start)
    if header <= previous_start:
        return False
    has_notice = _IGNORED_NOTICE.search(window.text, max(previous_start, header - _CONTEXT_CHARS, 0), header)
    return bool(has_notice) or _FINALIZER_FRAME in window.text[header : header + _CONTEXT_CHARS]


def _cpp_type_position(window: LogWindow, start: int) -> int | None:
    index = window.text.rfind("terminate called after", max(0, start - _CONTEXT_CHARS), start)
    return window.position(index) if index >= 0 and window.text.startswith("what()", start) else None


def find_errors(window: LogWindow) -> list[LoggedError]:
    text = window.text
    starts = error_starts(text)
    errors: list[LoggedError] = []
    for previous_start, start, next_start in zip([-1, *starts], starts, [*starts[1:], len(text)], strict=False):
        position = window.position(start)
        if not window.is_in_core(position):
            continue
        end = window.next_writer_start(start, min(next_start, start + _MAX_MESSAGE_CHARS))
        name_prefix = re.split(r"\s", text[max(0, start - _MAX_NAME_CHARS) : start])[-1]
        name_start = window.position(start - len(name_prefix))
        headline = range(name_start, window.position(_headline_end(text, start, end)))
        span = range(name_start, window.position(end))
        is_ignored = _is_ignored(window, position, previous_start)
        is_cpp = bool(_CPP_EXCEPTION.match(text, start))
        errors.append(LoggedError(position, headline, span, is_ignored, is_cpp, _cpp_type_position(window, start)))
        if len(errors) == _MAX_ERRORS:
            break
    return errors


def find_error_lines(window: LogWindow) -> list[range]:
    """Return the spans of the last lines that a logger, a shell or a kernel marks as errors."""
    text = window.text
    marked = (match.start() for match in _ERROR_LINE.finditer(text) if not _METRIC.match(text, match.start()))
    starts = chain(marked, window.error_level_lines())
    in_core = (start for start in starts if window.is_in_core(window.position(start)))
    printed = [start for start in sorted(in_core)[-_MAX_ERROR_LINES:] if not is_quoted_source(text, start)]
    spans = [(start, _line_end(text, start, min(len(text), start + _MAX_HEADLINE_CHARS))) for start in printed]
    return [
        range(window.position(start), window.position(end))
        for start, end in spans
        if not _HARMLESS.search(text, start, end)
    ]
