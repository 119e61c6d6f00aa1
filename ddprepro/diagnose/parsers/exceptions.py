"""The errors that a passage shows, whether or not any signature knows them."""

import re
from dataclasses import dataclass
from itertools import chain, islice

from ddprepro.diagnose.reading.log_window import Passage
from ddprepro.diagnose.reading.quoted_source import is_echo

_BY_NAME = re.compile(r"(?:Error(?<=[A-Za-z]Error)|Exception|Interrupt(?<=KeyboardInterrupt))(?=\**: |:?[ \t]*$)", re.M)
# StopIteration, socket.timeout and their like are told by their place: under a frame, and further left.
_BY_PLACE = re.compile(
    r'^( *)  File "[^\n]{1,400}", line \d+, in [^\n]*\n(?:\1   [^\n]*\n){0,8}'
    r"\1(?P<name>(?:\w+\.)+\w+(?=: )|(?:\w+\.)*[A-Z][a-z]+[A-Z]\w+(?=: |$)|(?:\w+\.)+[A-Z]\w+$)",
    re.MULTILINE,
)
_NATIVE = re.compile(r"what\(\): |terminate called (?:without an active|after throwing (?![^\n]*\s*what\(\): ))")
_ARGPARSE = re.compile(r"\.py: error: ")
_ALARM = re.compile(
    r"(?<![=\"'])(?:ERROR|FATAL|CRITICAL)\b(?<!_level: ERROR)|(?:[Ee]rror|[Ff]atal)(?::| #| in | while | executing )"
    r"|Assertion .{1,200} failed|Check failed: |Traceback \(most recent|frame #\d+: "
    r"|MPI_ABORT|job killed|[Kk]ernel (?:crashed|died)|unable to launch|non-zero status"
    r"|(?:[Rr]eturn|[Ee]xit|exited with) (?:code|status):? (?:= )?-?[1-9]"
    r"|: (?:command not found|No module named|No such file or directory|Permission denied)"
    r"|[\[<](?:[Ee]rror|[Ff]atal|[Cc]ritical)[\]>] "
    # NCCL's trace of a failed call. A sound job prints such lines too, but for its sockets as it shuts down.
    r"|NCCL INFO (?:init|group)\.cc:\d+ -> [1-6]\b"
)
# A rate called "error", such as `val error: 0.03, loss 0.4`: no sentence goes on from its number.
_METRIC = re.compile(r"\[?[Ee]rror[]:] +\d{1,3}\.\d+(?:e-\d+)? ?%?(?:[ \t]*(?:$|[,;|(\[])|[ \t]+\w+[:= ] ?\d)", re.M)
# Where another writer's text begins, so that it is not read as part of the error before it.
NEXT_RECORD = re.compile(
    r"Traceback \(|Exception ignored|ERROR:|WARNING:|\[(?:ERROR|WARNING|INFO)\]|\[\d{4}-\d\d-\d\d|NCCL (?:WARN|INFO)"
    r"|failed \(exitcode|Sending process \d|srun: |slurmstepd: |={20}|Child process with PID|mpirun noticed"
    r"|(?:Aborted|Segmentation fault|Bus error) \(core|Caught signal|Fatal Python error|\d Killed "
    r"|\n ?(?:free\(\)|double free|munmap_chunk|corrupted |malloc\(\)|\[Rank \d+\] Watchdog)"
    r"|\n ?(?:Killed|Aborted|Segmentation fault|Bus error)$",
    re.MULTILINE,
)
_STARTS_A_LINE = re.compile(r" ?[\w.]+")
_MENTION = re.compile(r"[a-z]Warning: (?!.*(?:File |Traceback))|^ ?\d+ +\| [^:]*$")
_STATEMENT = re.compile(r"\b(?:raise|except|import|class) [\w.]*$")
_IGNORED = re.compile(r"Exception ignored (?:in|on|while)|Error in atexit|--- Logging error ---")
_FINALIZER = "in _run_finalizers"  # multiprocessing prints what one raises, and goes on
_NO_ERROR = re.compile(r"\w+: \d+\.\d")  # a metric, such as MeanSquaredError
_LONGEST_NAME = 40
_LONGEST_MESSAGE = 20_000
_LONGEST_HEAD = 400
_LONGEST_LEAD = 300
_MAX_ERRORS = 1024
_MAX_ALARMS = 16


@dataclass(frozen=True)
class Error:
    """Its places are positions in the passage."""

    position: int
    head: range  # its type and the start of its message, which say what it is
    whole: range
    is_ignored: bool  # Python went on after it, as after one in a destructor
    thrown: int | None  # the line that gives the type of a C++ exception


def _starts(text: str) -> list[int]:
    by_name = {found.start() for pattern in (_BY_NAME, _NATIVE, _ARGPARSE) for found in pattern.finditer(text)}
    by_place = (found.span("name") for found in _BY_PLACE.finditer(text))
    starts = by_name | {start for start, end in by_place if not _BY_NAME.search(text, start, end + 2)}
    return sorted(start for start in starts if _was_raised(text, start))


def names_an_error(text: str) -> bool:
    return bool(_starts(text))


def _was_raised(text: str, start: int) -> bool:
    """As against a name in a line of source, a warning, a table or a metric."""
    before = text[max(0, start - _LONGEST_LEAD) : start].rpartition("\n")[2]
    if _STARTS_A_LINE.fullmatch(before):  # even under a call that its frame left open
        return not _NO_ERROR.match(text, start) or "File " in text[max(0, start - _LONGEST_LEAD) : start]
    is_mentioned = _MENTION.search(before)
    return not (is_mentioned or _NO_ERROR.match(text, start) or _STATEMENT.search(before) or is_echo(text, start))


def _line_end(text: str, index: int, limit: int) -> int:
    end = text.find("\n", index, limit)
    return limit if end < 0 else end


def _head_end(text: str, start: int, end: int) -> int:
    """A message may be wrapped once, or begin on the next line. A bare name has none."""
    limit = min(end, start + _LONGEST_HEAD)
    first = _line_end(text, start, limit)
    return _line_end(text, first + 1, limit) if ":" in text[start:first] else first


def _is_ignored(passage: Passage, position: int, previous: int) -> bool:
    """`previous` is where the error before it starts in the text."""
    header = passage.text_index(passage.traceback_at(position).start)
    if header <= previous:
        return False
    is_announced = _IGNORED.search(passage.text, max(previous, header - _LONGEST_LEAD, 0), header)
    return bool(is_announced) or _FINALIZER in passage.text[header : header + _LONGEST_LEAD]


def _thrown(passage: Passage, start: int) -> int | None:
    line = passage.text.rfind("terminate called after", max(0, start - _LONGEST_LEAD), start)
    return passage.position(line) if line >= 0 and passage.text.startswith("what()", start) else None


def find_errors(passage: Passage) -> list[Error]:
    text, errors = passage.text, list[Error]()
    starts = _starts(text)
    for previous, start, following in zip([-1, *starts], starts, [*starts[1:], len(text)], strict=False):
        position = passage.position(start)
        if not passage.owns(position):
            continue
        limit = passage.other_writer(start, min(following, start + _LONGEST_MESSAGE))
        end = other.start() if (other := NEXT_RECORD.search(text, start, limit)) else limit
        name = re.split(r"\s", text[max(0, start - _LONGEST_NAME) : start])[-1]
        first = passage.position(start - len(name))
        head = range(first, passage.position(_head_end(text, start, end)))
        whole, is_ignored = range(first, passage.position(end)), _is_ignored(passage, position, previous)
        errors.append(Error(position, head, whole, is_ignored, _thrown(passage, start)))
        if len(errors) == _MAX_ERRORS:
            break
    return errors


def find_alarms(passage: Passage) -> list[range]:
    """Lines that a logger, a shell or a kernel marks as errors, though they name no exception."""
    text = passage.text
    marked = (found.start() for found in _ALARM.finditer(text) if not _METRIC.match(text, found.start()))
    starts = chain(marked, passage.logged_errors())
    printed = (start for start in starts if passage.owns(passage.position(start)) and not is_echo(text, start))
    return [
        range(passage.position(start), passage.position(_line_end(text, start, min(len(text), start + _LONGEST_HEAD))))
        for start in islice(printed, _MAX_ALARMS)
    ]
