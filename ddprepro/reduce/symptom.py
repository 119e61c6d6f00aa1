"""What a run shows of a failure, and whether two runs show the same failure."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Literal

from ddprepro.catalog.selection import BuiltInCatalog
from ddprepro.check.analysis import analyse
from ddprepro.check.first_failure import first_failure, probe_error
from ddprepro.check.report import CheckReport
from ddprepro.check.rules import find_rule
from ddprepro.evidence.failure_order import Failure
from ddprepro.evidence.finding import Finding
from ddprepro.evidence.model import RankState, describe_returncode, last_user_frame
from ddprepro.evidence.rank_states import describe_rank_states, is_deadlock
from ddprepro.evidence.recording import Recording
from ddprepro.probe.library_frames import is_library_file
from ddprepro.reduce.marks import SCRATCH_FOLDER
from ddprepro.text import one_line

Location = tuple[str, int]  # a file and a line
RAISED_AT, REPORTED_AT = "raised", "reported"  # the labels of places; a hang's places have the names of its calls
_STANDARD_NAMES = {"weight", "bias", "module", "args"}
_PICKLING_RULE = "unpicklable_object"  # Its case identifies the object, whose path changes with the code.
_GENERAL_RULE = "job_failed"
_SECONDS_BLOCKED = 5.0
_CATALOG = BuiltInCatalog()
_TRACEBACK_LINE = re.compile(r'File "([^"]+\.py)", line (\d+)')
_ATTRIBUTE_PATH = re.compile(r"[A-Za-z_][\w\[\]]*(?:\.[\w\[\]]+)+(?![\w\[\](])")
_LAUNCHER_OUTPUT = re.compile(r"(?m)^Traceback|^.*torch/distributed/elastic")
# These parts of a message change from run to run, or when the script moves.
_VOLATILE = (
    r"0x[0-9a-f]{6,}|\btmp\w{8}\b|\[?[\d.]{7,15}\]?:\d+"  # an address, a temporary name, or an IP address with a port
    r"|[^\s\"']*/ddp\w{8}/(?:case/)?|(?<![\w.-])(?:\./|/tmp/)"  # the working folder, or the temporary one
    r"|(?<=[Rr]ank )\d+|(?<=process )\d+|(?<=pid )\d+"
)
_NUMBERS = r"-?\d[\d.]*(?:e[-+]?\d+)?(?:(?:, |-| | and )\d[\d.]*)*"
_PARAMETER_NAMES = r"(?:\w+\.)*(?:weight|bias)\b(?:(?:, | and )(?:\w+\.)*(?:weight|bias)\b)*(?: and \d+ more)?"


@dataclass(frozen=True)
class Symptom:
    """One failure of a run. `kind` is the kind of expectation that a case needs for it."""

    kind: Literal["error", "exit", "hang", "finding"]
    summary: str  # for people
    rule: str
    case: str | None = None
    name: str = ""  # the type of an exception, or how a process exited
    role: str = ""
    message: str | None = ""  # None in a target that accepts any message
    raised_in: str = ""  # the library function that raised the exception
    places: list[tuple[str, Location]] = field(default_factory=list)
    objects: frozenset[str] = frozenset()  # what its finding names, such as fc for the parameter encoder.fc.bias
    other_rules: frozenset[str] = frozenset()  # the rules of the run's other silent findings
    failure: Failure | None = None


def _places_of(finding: Finding | None) -> list[tuple[str, Location]]:
    location = re.fullmatch(r"(.*?)(?::|, line )(\d+)", finding.location or "") if finding else None
    return [(REPORTED_AT, (location[1], int(location[2])))] if location else []


def _objects_in(lines: list[str]) -> frozenset[str]:
    """Return the last name of each attribute path in the first line that has any. Quoted source code does not count."""
    for line in lines:
        paths = _ATTRIBUTE_PATH.findall(re.sub(r"\S+\.py\b(:\d+: .*)?", "", line))
        names = ([name for name in re.findall(r"[A-Za-z_]\w*", path) if name not in _STANDARD_NAMES] for path in paths)
        if objects := frozenset(parts[-1] for parts in names if parts and parts[0] not in ("torch", "dist", "DDP")):
            return objects
    return frozenset()


def _last_message(message: str) -> str:
    """Return the message of an exception, without the traceback that a DataLoader or a launcher has put in it."""
    return re.sub(r"(?s)^.*Traceback \(most recent call last\):\n(?: [^\n]*\n)*(?:[\w.]+: )?", "", message).strip()


def _symptom_of_failure(failure: Failure, finding: Finding | None, stderr: str) -> Symptom:
    rule = finding.rule if finding else _GENERAL_RULE
    symptom = Symptom("exit", failure.describe(), rule, role=failure.process.role, failure=failure)
    if finding and rule != _GENERAL_RULE:
        symptom = replace(symptom, case=finding.case, places=_places_of(finding), objects=_objects_in(finding.evidence))
    if not (raised := failure.raised):
        lines = _LAUNCHER_OUTPUT.split(stderr)[0].strip().splitlines()
        return replace(symptom, name=describe_returncode(failure.process.returncode or 0), message="".join(lines[-1:]))
    frame = last_user_frame(raised.frames)
    locations = [(frame.file, frame.line)] if frame else []
    inner = [(file, int(line)) for file, line in _TRACEBACK_LINE.findall(raised.message) if not is_library_file(file)]
    places = [(RAISED_AT, location) for location in locations + inner[-1:]] + symptom.places
    innermost = raised.frames[-1] if raised.frames and raised.frames[-1] is not frame else None
    raised_in = f"{innermost.file.rpartition('/')[2]}:{innermost.function}" if innermost else ""
    message = _last_message(raised.message)
    return replace(symptom, kind="error", name=raised.type, message=message, raised_in=raised_in, places=places)


def _symptom_of_finding(finding: Finding, others: Collection[Finding] = ()) -> Symptom:
    summary = f"{finding.rule}{f' at {finding.location}' if finding.location else ''}: {one_line(finding.message)}"
    symptom = Symptom(
        "finding",
        summary,
        finding.rule,
        finding.case,
        message=finding.message,
        objects=_objects_in([finding.message, *finding.evidence]),
    )
    return replace(symptom, places=_places_of(finding), other_rules=frozenset(other.rule for other in others))


def _symptom_of_hang(waits: list[RankState], report: CheckReport) -> Symptom:
    finding = next((finding for finding in report.findings if finding.rule in report.hang_rules), None)
    places = [(str(state.call), (state.frame.file, state.frame.line)) for state in waits]
    summary = f"deadlock: {'; '.join(describe_rank_states(waits))}"
    rule, case = (finding.rule, finding.case) if finding else ("", None)
    return Symptom("hang", summary, rule, case, places=places)


def _with_proved_deadlock(recording: Recording) -> Recording:
    """Count ranks that were all blocked at the time limit as deadlocked. `check` proves no deadlock on a GPU."""
    node = recording.deciding_node
    if node.ending == "timeout" and not node.deadlock and is_deadlock(node.waits, _SECONDS_BLOCKED):
        return Recording([replace(node, ending="deadlock", deadlock=node.waits)], recording.events)
    return recording


def read_symptoms(recording: Recording, ignored_rules: Collection[str] = ()) -> list[Symptom]:
    """Return the failure that stopped a run, or else its silent findings."""
    recording = _with_proved_deadlock(recording)
    report, failure = analyse(recording, _CATALOG, ignored_rules), first_failure(recording)
    first = next(iter(report.findings), None)
    if failure and first and first.rule != _GENERAL_RULE and (failure.is_secondary or not failure.raised):
        return [_symptom_of_finding(first)]  # The error is only a result, and differs from run to run.
    if failure:
        is_about_failure = first and find_rule(first.rule).kind != "silent"
        return [_symptom_of_failure(failure, first if is_about_failure else None, report.stderr)]
    if recording.deadlock:
        return [_symptom_of_hang(recording.deadlock, report)]
    findings = [
        finding for finding in report.findings if finding.rule not in (_GENERAL_RULE, "time_limit_passed", "stalled")
    ]
    return [_symptom_of_finding(finding, findings) for finding in findings]


def describe_unusable_failure(recording: Recording) -> str | None:
    """Say why a run that has no symptom was still no success, or return None if it was one."""
    node = recording.deciding_node
    if error := probe_error(recording):
        return f"ddprepro's probe failed in the job: {one_line(error)}"
    if node.returncode:
        last_line = one_line(node.stderr.strip().rpartition("\n")[2])
        ending = f"the command ended with {describe_returncode(node.returncode)}, but no Python process of it failed"
        return f"{ending}: {last_line}" if last_line else ending
    if node.ending == "timeout" and any(state.still_for > _SECONDS_BLOCKED for state in node.waits):
        positions = "; ".join(describe_rank_states(node.waits))
        return f"the job is stuck, but not every rank waits in a collective, so no trial could prove it: {positions}"
    return None


@dataclass(frozen=True)
class Target:
    """The failure that every version of the program must show."""

    symptom: Symptom
    marks: frozenset[tuple[str, int | None]]  # the label and the mark of each of its places
    modules: list[str]  # the names of the user's modules, which a message no longer has once they are merged
    numbers_vary: bool = False
    scrub: Callable[[str], str] = str  # Messages are compared without their private parts, which the result will lack.

    @classmethod
    def of(cls, symptom: Symptom, mark_at: Callable[[str, int], int | None], modules: list[str]) -> "Target":
        """A rule's own evidence identifies its failure, so the numbers in the message are free to change."""
        return cls(symptom, _marks_of(symptom, mark_at), modules, numbers_vary=symptom.rule != _GENERAL_RULE)

    @property
    def variable_text(self) -> re.Pattern[str]:
        """A pattern for the parts of the message that may differ between runs of the same failure."""
        modules = "|".join(map(re.escape, sorted(["__main__", "__mp_main__", *self.modules], key=len, reverse=True)))
        patterns = [_VOLATILE, rf"(?<![\w.])(?:{modules})\.(?=\w)"]
        patterns += [_PARAMETER_NAMES] if self.symptom.kind == "finding" else []
        return re.compile("|".join(patterns + ([_NUMBERS] if self.numbers_vary else [])))

    def _words(self, message: str) -> list[str]:
        text = self.variable_text.sub("", self.scrub(SCRATCH_FOLDER.sub("", message)))
        return [word.removesuffix("s") for word in re.findall(r"\w+", text)] if self.numbers_vary else text.split()

    def is_shown_by(self, other: Symptom, mark_at: Callable[[str, int], int | None]) -> bool:
        """Return True if another run's symptom has the same rule or type, the same places and the same message.

        Its finding must still name one of the same layers. Deleting the call of a layer leaves that layer unused too,
        and the error would then remain without the user's own unused layer.
        """
        own = self.symptom
        fields = ("kind", "rule", "case", "name", "role", "raised_in")
        return (
            all(getattr(own, name) == getattr(other, name) for name in fields)
            and self.marks == _marks_of(other, mark_at)
            and (own.message is None or self._words(own.message) == self._words(other.message or ""))
            and (
                not other.objects
                or not own.objects
                or not own.objects.isdisjoint(other.objects)
                or own.rule == _PICKLING_RULE
            )
            and other.other_rules <= own.other_rules
        )


def _marks_of(symptom: Symptom, mark_at: Callable[[str, int], int | None]) -> frozenset[tuple[str, int | None]]:
    return frozenset((label, mark_at(*location)) for label, location in symptom.places)
