"""Parsing the lines in which launchers, schedulers and shells report that a process failed or was killed."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from ddprepro.diagnose.model import ProcessExit
from ddprepro.diagnose.reading.ignore_source_lines import is_quoted_source
from ddprepro.diagnose.reading.log_window import LogWindow

# Each signal's number on Linux, whichever system reads the log, its name, and how a shell describes it.
_SIGNALS = [
    (1, "SIGHUP", "Hangup"),
    (2, "SIGINT", None),
    (4, "SIGILL", "Illegal instruction"),
    (6, "SIGABRT", "Aborted"),
    (7, "SIGBUS", "Bus error"),
    (8, "SIGFPE", "Floating point exception"),
    (9, "SIGKILL", "Killed"),
    (11, "SIGSEGV", "Segmentation fault"),
    (15, "SIGTERM", None),
]
_BY_NUMBER = {number: name for number, name, _ in _SIGNALS}
_BY_DESCRIPTION = {description: name for _, name, description in _SIGNALS if description}
# A shell reports signal N as exit status 128 + N. A program that exits with status -N gets 256 - N.
_BY_EXIT_STATUS = {status: _BY_NUMBER[number] for number in (6, 7, 9, 11) for status in (128 + number, 256 - number)}
_BY_WINDOWS_CODE = {0xC0000005: "SIGSEGV", 0xC00000FD: "SIGSEGV", 0xC0000409: "SIGABRT", 0xC0000374: "SIGABRT"}
_FIELDS = {
    "code": r"(?P<code>-?\d{1,10})\b",
    "number": r"(?P<number>\d{1,2})\b",
    "name": r"(?P<name>SIG[A-Z]{3,4})\b",
    "words": f"(?P<words>{'|'.join(_BY_DESCRIPTION)})",
    "rank": r"(?P<rank>\d{1,6})\b",
}


@dataclass(frozen=True)
class _Format:
    """One way in which a program reports a process exit. ProcessExit explains `label` and `failed_first`."""

    keyword: str  # the pattern is compiled only for a log that contains this text
    pattern: str
    label: str = "a process"
    failed_first: bool = False
    only_first: bool = False  # True if later reports are about processes that this program killed itself


_TORCHRUN_ROW = r"rank\s*: {rank} \(local_rank: \d+\)\s+exitcode\s*: {code}"
_TORCHRUN_ROOT_CAUSE = (
    r"Root Cause[^\[]{{0,80}}\[0\]:"
    r"(?:\s+time\s*: (?P<minute>\S{{16}}):\d\d\s+host\s*: (?P<host>\S{{1,255}}))?.{{0,200}}?"
)
_SPAWN = r"process {rank} terminated with (?:signal {name}|exit code {code})"
_LIGHTNING = r"(?:\[rank: {rank}\] )?Child process with PID \d+ terminated with code {code}"
_MPIRUN = r"process rank {rank} with PID \d+ on node \S+\s+exited on signal {number}"
_SRUN = r"srun: error: \S+ (?:task {rank}|(?P<tasks>tasks [\d,-]{{1,80}})): "
_SHELL = r"(?:^ ?|(?:/s|/it|\d)\]|line \d+: +\d+ +){words}(?: \(core dumped\)|  |[ \t]*$)"
_CTRL_C = r"(?<!except )(?<!raise )(?<!, )(?<![(`'\"])(?P<words>Keyboard ?[Ii]nterrupt)"
_BY_EVENT = {
    **dict.fromkeys(("Cancelled", "Terminated"), "SIGTERM"),
    **dict.fromkeys(("Keyboardinterrupt", "Keyboard interrupt", "^c", "Ctrl-c", "Control-c"), "SIGINT"),
    **dict.fromkeys(("Exited", "Error", "Killing")),
}
_FORMATS = [
    _Format("Root Cause", _TORCHRUN_ROOT_CAUSE + _TORCHRUN_ROW, "rank {}", True),
    _Format("failed (exitcode", r"failed \(exitcode: {code}\)(?: local_rank: {rank})?", "local rank {}", True),
    _Format("terminated with", _SPAWN, "process {}", True),
    _Format("terminated with", r"Process {rank} terminated with the following (?P<words>error)", "process {}", True),
    _Format("mpirun detected", r"mpirun detected that one or more processes (?P<words>exited)", "a rank", True),
    _Format("terminated with", _LIGHTNING, "rank {}", True),
    _Format("exits with return code", r"exits with return code (?:= )?{code}", "a rank", True),
    _Format(
        "--local_rank=", r"'--local_rank=\d+'[^\n]{{0,4000}}? returned non-zero exit status {code}", "a rank", True
    ),
    _Format("died, exit code", r"died, exit code: (?!-15){code}", "a worker", True),  # vLLM stops its own with SIGTERM
    _Format("died with <", r"died with <Signals\.{name}", failed_first=True),
    _Format("exited on signal", _MPIRUN, "rank {}", True),
    _Format("killed by signal", r"is killed by signal: {words}", "a DataLoader worker", True),
    _Format("<Signals.", r"<Signals\.{name}: \d"),
    _Format("death signal", r"Received (?:Signals\.{name}|{number}) death signal", "the launcher", True),
    _Format("got signal", r"SignalException: Process \d+ got signal: {number}", "the launcher", True),
    _Format("Main process received", r"Main process received {name}", "the launcher", True),
    _Format("closing signal", r"closing signal (?=SIGINT){name}", "the launcher", True),
    _Format("control-C", r"program aborting due to (?P<words>control-C)", failed_first=True),
    _Format("Ctrl-C", r"srun: sending (?P<words>Ctrl-C)", failed_first=True),
    _Format("Killing subprocess", r"sigkill_handler\] (?P<words>Killing) subprocess", "a rank"),
    _Format("Keyboard", _CTRL_C, failed_first=True),
    _Format("^C", r"(?:^|\] ?)(?P<words>\^C)", failed_first=True),
    _Format("exitcode", _TORCHRUN_ROW, "rank {}"),
    _Format("exitcode", r"exitcode\s*: {code}"),
    _Format("received by PID", r"Signal \d+ \({name}\) received by PID"),
    _Format("srun: error", _SRUN + r"(?:{words}|Exited with exit code {code})", "task {}", True, only_first=True),
    _Format("CANCELLED AT", r"JOB \d+ (?:ON \S+ )?(?P<words>CANCELLED) AT", "the job", True),
    _Format("CANCELLED AT", r"STEP [\d.]+ (?:ON \S+ )?(?P<words>CANCELLED) AT", "the job step"),
    _Format("Terminated", r"(?:^ ?|(?:/s|/it)\])(?P<words>Terminated)[ \t]*$", "the command", True),
    _Format("in cluster <", r"Subject: Job \d+[^\n]{{0,200}} in cluster <[^\n]{{1,80}}> (?P<words>Exited)", "the job"),
    _Format("Caught signal", r"Caught signal {number}"),
    _Format("Program ", r"Program (?:terminated with|received) signal (?:{name}|{number})"),
    _Format("Signal: ", r"\] Signal: {words}"),
    _Format("Fatal Python error", r"Fatal Python error: {words}"),
    _Format("with exit code", r"(?:Process finished|command terminated|^ ?Exited) with exit code {code}"),
    # Other negative codes, such as -1, are often a program's own error codes and not signals.
    _Format("eturn code", r"[Rr]eturn code:? (?=-(?:6|7|9|11)\b){code}"),
    _Format(" killed  ", r"^ ?(?:zsh:|\[\d+\] +\d+) (?P<words>killed)  "),
    *(_Format(words, _SHELL) for words in _BY_DESCRIPTION),
]
EXIT_KEYWORDS = sorted({form.keyword for form in _FORMATS if len(form.keyword) > 2})
_MAX_MATCHES_PER_FORMAT = 1024


def _signal_name(fields: dict[str, str | None]) -> str | None:
    """Return the signal that a report gives as an exit code, a number, a name or a description."""
    if code := fields.get("code"):
        status = int(code)
        return _BY_NUMBER.get(-status) or _BY_EXIT_STATUS.get(status) or _BY_WINDOWS_CODE.get(status % 2**32)
    if number := fields.get("number"):
        return _BY_NUMBER.get(int(number))
    words = (fields.get("words") or "").capitalize()
    return fields.get("name") or (_BY_EVENT | _BY_DESCRIPTION)[words]


def find_exits(window: LogWindow) -> Iterator[tuple[int, ProcessExit]]:
    """Yield each report of a process exit, with the position of its signal or exit code."""
    text = window.text
    reported: set[int] = set()
    for form in (form for form in _FORMATS if form.keyword in text):
        matches = re.finditer(form.pattern.format(**_FIELDS), text, re.MULTILINE | re.DOTALL)
        for match in islice(matches, 1 if form.only_first else _MAX_MATCHES_PER_FORMAT):
            fields = match.groupdict()
            index = next(match.start(name) for name in ("code", "number", "name", "words") if fields.get(name))
            position = window.position(index)
            if index in reported or not window.is_in_core(position) or is_quoted_source(text, match.start()):
                continue
            if form.only_first and fields["words"] == "Killed" and "CANCELLED AT" in text[:index]:
                continue  # Slurm itself kills the tasks of a cancelled job that do not exit in time
            reported.add(index)
            rank = int(fields["rank"]) if fields.get("rank") else None
            label = "a rank" if rank is None and "{}" in form.label else form.label
            if fields.get("code") != "0":
                label, place = fields.get("tasks") or label, (fields.get("host"), fields.get("minute"))
                yield position, ProcessExit(_signal_name(fields), label, rank, form.failed_first, *place)
