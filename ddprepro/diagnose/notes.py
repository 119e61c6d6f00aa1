"""Building the diagnosis of a log: the matches for its last launch, and the notes about everything else."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ddprepro.catalog.known_error import KnownError
from ddprepro.catalog.selection import CatalogItem
from ddprepro.catalog.signature_phrase_matching import letters_only
from ddprepro.diagnose.error_order import first_of, may_precede
from ddprepro.diagnose.events import ErrorEvent, Severity
from ddprepro.diagnose.matching.match_groups import group_matches
from ddprepro.diagnose.model import Diagnosis, Note, Occurrence
from ddprepro.diagnose.reading.dump_detection import WHERE_DUMPS_ARE
from ddprepro.diagnose.root_cause import RootCause
from ddprepro.diagnose.timeline.launches import Launch
from ddprepro.text import one_line

_MAX_EARLIER_LAUNCHES = 5
_MAX_INTERRUPTED_PLACES = 4
_FUNCTION = re.compile(r'distributed_c10d\.py", line \d+, in (\w+)')
_SKIPPED_TEXT = "Some messages repeat throughout the log. ddprepro read and counted only their first and last copies."
_NO_STEP_TEXT = (
    "This log shows no training step. If the job had not begun to train, see: ddprepro explain first_collective_timeout"
)
_INTERRUPT_TEXT = (
    "The job was stopped with Ctrl-C (SIGINT), and the log shows no failure before that. If the job was hanging, "
    "`ddprepro check -- COMMAND` can find the cause of the hang."
)


def _note(kind: str, text: str, about: Occurrence, facts: Sequence[str] = ()) -> Note:
    return Note(kind, text, about.quote, about.location, about.rank, about.support, list(facts))


def _advice(error: ErrorEvent, launch: Launch, facts: Sequence[str] = ()) -> Note:
    """Return the note for a secondary error, a wrapper or a timeout whose cause is not in the log."""
    assert isinstance(error.item, KnownError)
    return _note(error.item.id, error.item.advice(launch.launcher), error.where, facts)


class _LaunchNotes:
    """Writes the notes about one launch. If the launch has no confident match, the first note is the answer."""

    def __init__(self, found: RootCause) -> None:
        self._found = found
        self._launch = found.launch

    def notes(self) -> list[Note]:
        found, unknown = self._found, self._found.unknown
        if found.is_hang and found.timeout:
            is_early = self._launch.launcher and not self._launch.has_trained
            facts = found.watchdog_facts or ([_NO_STEP_TEXT] if is_early else [])
            notes = [_advice(found.timeout, self._launch, facts), *self._beside(found.timeout.where)]
        elif found.causes:
            notes = list(self._beside(found.causes[0].best))
        elif unknown and unknown.severity <= Severity.PRINTED:
            notes = [self._first_error(unknown), *self._last_error(unknown)]
        elif found.interrupt:
            notes = [_note("interrupted", _INTERRUPT_TEXT, found.interrupt.where, self._interrupted_places())]
            notes = [replace(notes[0], location=None, rank=None)]
        else:
            return list(self._without_cause())
        if handled := found.handled:
            match = f", which matches {handled.item.id}" if handled.item else ""
            text = f"Before that, the job logged this error{match}. It did not end the process, but it may be related."
            notes.append(_note("earlier_error", text, handled.where))
        return notes + self._secondary_errors(notes)

    def _beside(self, cause: Occurrence) -> Iterator[Note]:
        """Yield a note about an unknown error in a launch that also has a match or a timeout."""
        if not (error := self._found.unknown) or error.severity > Severity.PRINTED:
            return
        if may_precede(error.where, cause):
            text = "ddprepro does not recognise this other error. It may have happened first, and be the root cause."
            yield _note("unknown_error", text, error.where)
        elif error.severity == Severity.FATAL and error.where.error_id != cause.error_id:
            yield _note(
                "unknown_error", "The log also has this later error, which ddprepro does not recognise.", error.where
            )

    def _first_error(self, error: ErrorEvent) -> Note:
        text = "This error ended the job. ddprepro does not recognise it."
        if error.severity != Severity.FATAL:
            text = "This error probably ended the job. ddprepro does not recognise it."
        if self._found.timeout:
            text += " The other ranks then timed out, while they waited for the rank that failed."
        if later := [group.item.id for group in self._found.secondary]:
            text += f" Later errors, which probably follow from it, match: {', '.join(later)}."
        return _note("unknown_error", text, error.where, self._origin(error.where))

    def _last_error(self, first: ErrorEvent) -> Iterator[Note]:
        """Yield a note about the error of the rank that the launcher names, if that is another error."""
        failed = self._found.exits.first_failed_rank
        own = [error for error in self._found.unknown_errors if failed and error.where.rank == failed.rank]
        last = first_of(own)
        if last and last.severity == Severity.FATAL and _words(last) != _words(first):
            text = "The rank that the launcher reports as failed has this other error."
            yield _note("unknown_error", text, last.where, self._origin(last.where))

    def _origin(self, error: Occurrence) -> list[str]:
        """Return sentences that say which package raised an error, and on which rank if its line does not say."""
        facts = [f"The error was raised in {error.package_frame}."] if error.package_frame else []
        return facts + (self._exit_facts() if error.rank is None else list(self._found.exits.facts.values()))

    def _interrupted_places(self) -> list[str]:
        """Return a sentence for each line of the user's code at which a process was interrupted."""
        places: dict[str, str] = {}
        for where in (error.where for error in self._launch.errors if error.kind == "interrupt"):
            if where.location:
                calls = [name for name in _FUNCTION.findall(where.frames_text) if name != "wrapper"]
                subject = "A process" if where.rank is None else f"Rank {where.rank}"
                call = f", waiting in {calls[0]}" if calls else ""
                places.setdefault(where.location, f"{subject} was running {where.location}{call}.")
        return list(places.values())[:_MAX_INTERRUPTED_PLACES]

    def _secondary_errors(self, notes: list[Note]) -> list[Note]:
        """Return one note for each line with a secondary error, unless the diagnosis already shows that error."""
        found = self._found
        shown_lines = {line_id for group in found.causes for line_id in group.line_ids}
        shown_lines |= {note.quote.line_id for note in notes if note.quote}
        shown_errors = {group.best.error_id for group in found.causes}
        errors = [error.where for error in found.symptoms("timeout", "after_effect")]
        errors += [group.best for group in found.secondary]
        by_line = {error.quote.line_id: error for error in errors if error.error_id not in shown_errors}
        text = "This is a secondary error. It is the result of another failure."
        unshown = [error for line_id, error in by_line.items() if line_id not in shown_lines]
        return [_note("after_effect", text, replace(error, support=None)) for error in unshown]

    def _without_cause(self) -> Iterator[Note]:
        """Yield the notes for a launch in which nothing matched, and no exception is the first failure."""
        launch = self._launch
        if launch.ending != "finished":
            notes = [*self._best_hint()]
            yield from notes + self._secondary_errors(notes)
        yield from self._survived_errors()

    def _best_hint(self) -> Iterator[Note]:
        """Yield the line that says most about the end of the launch, with advice on where to find the cause."""
        found, launch = self._found, self._launch
        symptoms = found.symptoms("wrapper") + found.symptoms("after_effect")
        report = found.exits.first_report
        failure = next((error for error in launch.errors if error.severity <= Severity.FATAL), None)
        lines = [error for error in found.unknown_errors if not failure or may_precede(error.where, failure.where)]
        warning = next((error for error in launch.errors if error.kind == "cause"), None)
        if launch.truncation and not found.symptoms("wrapper"):
            text = "The traceback stops before the line that names the error. Run diagnose on the whole traceback."
            yield _note("cut_traceback", text, launch.truncation)
        elif line := max(lines, key=lambda error: (-error.severity, error.where.quote), default=None):
            text = "This is the last error message in the log. ddprepro does not recognise it."
            if line.severity == Severity.WARNING:
                text = "Python ignored this error, or it was logged as a warning. It may not have ended the job."
            yield _note("unknown_error", text, line.where, self._origin(line.where))
            if not (line.severity == Severity.WARNING and symptoms):
                return
        if symptoms:
            is_summary = symptoms[0].severity == Severity.REPORTED and report
            note = _advice(replace(symptoms[0], where=report) if is_summary and report else symptoms[0], launch)
            yield replace(note, facts=self._exit_facts())
            if failure and failure.line_before and not lines:
                text = "This is the last line before the failure. If a rank called sys.exit, it may give the reason."
                yield Note("last_output", text, failure.line_before)
        elif report:
            yield _note("ending", "A process failed, but the log does not show why.", report, self._exit_facts())
        elif warning and warning.item:
            text = f"This warning may be harmless. If the job hangs after it, see: ddprepro explain {warning.item.id}"
            yield _note("warning", text, warning.where)
        elif launch.nccl_warnings and not launch.has_trained:
            text = "NCCL printed this warning, which ddprepro does not recognise."
            yield Note("unknown_error", text, min(launch.nccl_warnings).quote)

    def _exit_facts(self) -> list[str]:
        failed = self._found.exits.first_failed_rank
        named = [f"The launcher reports that {failed.label.format(failed.rank)} failed."] if failed else []
        return [*self._found.exits.facts.values(), *named]

    def _survived_errors(self) -> Iterator[Note]:
        errors = [error for error in self._launch.survived if error.may_be_cause and error.severity <= Severity.PRINTED]
        if last := max(errors, key=lambda error: (error.where.error_id, error.item is not None), default=None):
            count = len({error.where.error_id for error in errors})
            verb = "continued, or was launched again," if last.severity <= Severity.FATAL else "continued"
            what = "the error below" if count == 1 else f"{count} errors. The last one is below"
            match = f" It matches {last.item.id}." if last.item and last.confidence != "possible" else ""
            yield _note("survived_error", f"The job {verb} after {what}.{match}", last.where)


def _words(error: ErrorEvent) -> bytes:
    return letters_only(error.where.quote.text)


def _summary(name: str, launch: Launch, catalog: Sequence[CatalogItem]) -> Note:
    """Return a note that says how an earlier launch ended. It quotes the error only if no case names it."""
    if launch.ending != "failed":
        return Note("earlier_launch", f"{name} {'finished' if launch.ending == 'finished' else 'shows no failure'}.")
    found = RootCause(launch, catalog, has_every_line=False)
    if found.causes and not found.is_hang:
        cause = found.causes[0]
        place = f"on line {cause.best.quote.line} of the log"
        return Note("earlier_launch", f"{name} failed with {cause.item.id} ({cause.confidence}), {place}.")
    first = next(iter(_LaunchNotes(found).notes()), None)
    if first and first.kind == "interrupted":
        return Note("earlier_launch", f"{name} was stopped with Ctrl-C.")
    return Note("earlier_launch", f"{name} failed.", first.quote if first else None)


def _earlier_launches(launches: list[Launch], catalog: Sequence[CatalogItem]) -> Iterator[Note]:
    *earlier, last = launches
    if not earlier:
        return
    has_one_file = all(launch.source == last.source for launch in earlier)
    start = f"starts at line {last.first_line}" if has_one_file else f"wrote {one_line(last.source)}"
    yield Note("launches", f"The log has {len(launches)} launches. This answer is about the last, which {start}.")
    if (unlisted := len(earlier) - _MAX_EARLIER_LAUNCHES) > 0:
        yield Note("earlier_launch", f"The launches before launch {unlisted + 1} are not listed.")
    for number, launch in list(enumerate(earlier, 1))[-_MAX_EARLIER_LAUNCHES:]:
        yield _summary(f"Launch {number}", launch, catalog)


def build_diagnosis(launches: list[Launch], catalog: Sequence[CatalogItem], skipped_repeats: bool) -> Diagnosis:
    launch = launches[-1]
    found = RootCause(launch, catalog, has_every_line=not skipped_repeats)
    notes = _LaunchNotes(found).notes()
    causes = found.causes
    if notes and notes[0].kind == "cut_traceback":
        causes = list(group_matches(launch.guesses).values())
    timeout_text = f"{found.timeout.where.quote.text} {found.timeout.where.error_text}" if found.timeout else ""
    if (launch.watchdog_lines or "nccl" in timeout_text.lower()) and (found.is_hang or found.watchdogs.has_mismatch):
        notes.append(Note("dumps", WHERE_DUMPS_ARE))
    notes += _earlier_launches(launches, catalog)
    if skipped_repeats:
        notes.append(Note("skipped_repeats", _SKIPPED_TEXT))
    matches = [group.to_match() for group in causes]
    return Diagnosis(matches, notes, ending=launch.ending, runs=len(launches), launcher=launch.launcher)
