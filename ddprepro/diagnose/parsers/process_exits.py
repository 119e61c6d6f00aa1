"""Which signal ended which process, in the words of each launcher, scheduler and shell."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from ddprepro.diagnose.reading.log_window import Passage
from ddprepro.diagnose.reading.quoted_source import is_echo

# Linux's numbers, whatever system reads the log.
_NUMBERS = {
    1: "SIGHUP",
    4: "SIGILL",
    6: "SIGABRT",
    7: "SIGBUS",
    8: "SIGFPE",
    9: "SIGKILL",
    11: "SIGSEGV",
    15: "SIGTERM",
}
# A shell adds 128 to the signal's number, and a negative status wraps round to 256 less it.
_PASSED_ON = {status: _NUMBERS[number] for number in (6, 7, 9, 11) for status in (128 + number, 256 - number)}
_WINDOWS_CODES = {0xC0000005: "SIGSEGV", 0xC00000FD: "SIGSEGV", 0xC0000409: "SIGABRT", 0xC0000374: "SIGABRT"}
_WORDS = {
    "Killed": "SIGKILL",
    "Segmentation fault": "SIGSEGV",
    "Bus error": "SIGBUS",
    "Aborted": "SIGABRT",
    "Hangup": "SIGHUP",
    "Illegal instruction": "SIGILL",
    "Floating point exception": "SIGFPE",
}
_PARTS = {
    "code": r"(?P<code>-?\d{1,10})\b",
    "number": r"(?P<number>\d{1,2})\b",
    "name": r"(?P<name>SIG[A-Z]{3,4})\b",
    "words": f"(?P<words>{'|'.join(_WORDS)})",
    "rank": r"(?P<rank>\d{1,6})\b",
}


@dataclass(frozen=True)
class _Form:
    cue: str  # plain text that the form holds, so that a log compiles only the patterns that it may need
    pattern: str
    who: str = "a process"
    # A launcher's word on who failed first outweighs a report of any death, which may be the launcher's own doing.
    is_verdict: bool = False
    only_first: bool = False  # the later ones are of the processes that it then ended


_SUMMARY_ROW = r"rank\s*: {rank} \(local_rank: \d+\)\s+exitcode\s*: {code}"
_SRUN = r"srun: error: \S+ (?:task {rank}|(?P<tasks>tasks [\d,-]{{1,80}})): "
_FORMS = [
    _Form("Root Cause", r"Root Cause[^\[]{{0,80}}\[0\]:.{{0,200}}?" + _SUMMARY_ROW, "rank {}", True),
    _Form("failed (exitcode", r"failed \(exitcode: {code}\)(?: local_rank: {rank})?", "local rank {}", True),
    _Form("terminated with", r"process {rank} terminated with (?:signal {name}|exit code {code})", "process {}", True),
    _Form(
        "terminated with",
        r"(?:\[rank: {rank}\] )?Child process with PID \d+ terminated with code {code}",
        "rank {}",
        True,
    ),
    _Form("exits with return code", r"exits with return code (?:= )?{code}", "a rank", True),
    _Form("died, exit code", r"died, exit code: {code}", "a worker", True),
    _Form("died with <", r"died with <Signals\.{name}", is_verdict=True),
    _Form(
        "exited on signal", r"process rank {rank} with PID \d+ on node \S+\s+exited on signal {number}", "rank {}", True
    ),
    _Form("killed by signal", r"is killed by signal: {words}", "a DataLoader worker", True),
    _Form("<Signals.", r"<Signals\.{name}: \d"),
    _Form("death signal", r"Received (?:Signals\.{name}|{number}) death signal", "the launcher", True),
    _Form("got signal", r"SignalException: Process \d+ got signal: {number}", "the launcher", True),
    _Form("exitcode", _SUMMARY_ROW, "rank {}"),
    _Form("exitcode", r"exitcode\s*: {code}"),
    _Form("received by PID", r"Signal \d+ \({name}\) received by PID"),
    _Form("srun: error", _SRUN + r"(?:{words}|Exited with exit code {code})", "task {}", True, only_first=True),
    _Form("CANCELLED AT", r"JOB \d+ (?:ON \S+ )?(?P<words>CANCELLED) AT", "the job", True),
    _Form("Caught signal", r"Caught signal {number}"),
    _Form("Program ", r"Program (?:terminated with|received) signal (?:{name}|{number})"),
    _Form("Signal: ", r"\] Signal: {words}"),
    _Form("Fatal Python error", r"Fatal Python error: {words}"),
    _Form("with exit code", r"(?:Process finished|command terminated|^ ?Exited) with exit code {code}"),
    # Other negative codes, such as -1, are often a program's own.
    _Form("eturn code", r"[Rr]eturn code:? (?=-(?:6|7|9|11)\b){code}"),
    _Form(" killed  ", r"^ ?(?:zsh:|\[\d+\] +\d+) (?P<words>killed)  "),
    *(
        _Form(words, r"(?:^ ?|(?:/s|/it|\d)\]|line \d+: +\d+ +){words}(?: \(core dumped\)|  |[ \t]*$)")
        for words in _WORDS
    ),
]
CUES = sorted({form.cue for form in _FORMS})
_MAX_COPIES = 1024


@dataclass(frozen=True)
class Ending:
    signal: str | None  # None for an exit status of the process's own choosing
    who: str  # with {} for the rank
    rank: int | None
    is_verdict: bool


def _signal(said: dict[str, str | None]) -> str | None:
    if code := said.get("code"):
        status = int(code)
        return _NUMBERS.get(-status) or _PASSED_ON.get(status) or _WINDOWS_CODES.get(status % 2**32)
    if number := said.get("number"):
        return _NUMBERS.get(int(number))
    words = (said.get("words") or "").capitalize()
    return "SIGTERM" if words == "Cancelled" else said.get("name") or _WORDS[words]


def find_endings(passage: Passage) -> Iterator[tuple[int, Ending]]:
    """Each with the position of the signal's name or number."""
    text, places = passage.text, set[int]()
    for form in (form for form in _FORMS if form.cue in text):
        copies = re.finditer(form.pattern.format(**_PARTS), text, re.MULTILINE | re.DOTALL)
        for found in islice(copies, 1 if form.only_first else _MAX_COPIES):
            said = found.groupdict()
            index = next(found.start(part) for part in ("code", "number", "name", "words") if said.get(part))
            position = passage.position(index)
            if index in places or not passage.owns(position) or is_echo(text, found.start()):
                continue
            if form.only_first and said["words"] == "Killed" and "CANCELLED AT" in text[:index]:
                continue  # by Slurm, which gives a cancelled step a little time to end
            places.add(index)
            rank = int(said["rank"]) if said.get("rank") else None
            who = said.get("tasks") or ("a rank" if rank is None and "{}" in form.who else form.who)
            if said.get("code") != "0":
                yield position, Ending(_signal(said), who, rank, form.is_verdict)
