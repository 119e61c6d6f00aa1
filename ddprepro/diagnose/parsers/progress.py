"""Finding the lines that show a job's progress: its training steps, and the message that it has finished."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby, pairwise
from operator import itemgetter

from ddprepro.diagnose.model import Quote
from ddprepro.diagnose.reading.log_window import LogWindow

_PROGRESS_BAR = re.compile(r"(?<!\d)(\d{1,12}(?:/\d+|it)) \[\d+:\d")
_PREPARATION = re.compile(r"(?i)loading|fetching|resolving|tokeniz|examples/s|B/s")
_STEP = re.compile(
    r"oss\W{1,4}\d|\b(?:step|iter|iteration|epoch|batch|global_step)s?\W{1,12}\d|\[ *\d+/ *\d+\]|^ *\d+/\d+ .*\d\.\d"
    r"|\u635f\u5931\W{1,4}\d",  # "loss" in Chinese
    re.IGNORECASE,
)
# wandb prints the last value of each metric when a run ends, even if the run has failed.
_NOT_A_STEP = re.compile(r"[a-z]Error|Warning|File |wandb: |srun: |slurmstepd|NCCL|\bSTEP \d")
_SHAPE_LETTERS = 24
_MAX_LINE_CHARS = 400
_LIBRARY_FINISHED = re.compile(
    r"Training (?:time:?|took) \d|Total (?:pre)?training time|`Trainer.fit` stopped|'train_runtime'"
    r"|\*\*\* \w+ metrics \*\*\*"
    r"|\[after training is done\]|Final validation metrics|wandb: (?:Run summary|Find logs at|.*\(success\))"
    r"|worker group successfully finished|Process finished with exit code 0|in cluster <[^\n]{1,80}> Done"
    r"|exits successfully(?=[\s\S]{0,2000}exits successfully)"  # DeepSpeed prints this for each rank
)
_SCRIPT_FINISHED = re.compile(
    r"train(?:ing)? (?:is |has |was )?(?:complete|finished|done|ended)|(?:finished|done|completed|end of) training"
    r"|\brun complete|\u8bad\u7ec3(?:\u5b8c\u6210|\u7ed3\u675f)",
    re.IGNORECASE,
)
_ABOUT_A_PART = re.compile(r"(?i)\b(?:epoch|fold|stage)\W{0,3}\d|\d%|\b(?:when|will|until|once|if|not)\b")
# A line such as "Done" can be about any part of the job, so it counts only at the end of a log with steps.
_LAST_WORDS = re.compile(
    r"(?im)(?:^|: |- |\] )[^\w\n]{0,40}(?:all |job |run |script )?(?:finished|done|completed?)(?: successfully)?"
    r"(?: (?:at|on|in)\b.*)?[^\w\n]{0,40}$"
)
_LAST_LINES = 3
_AFTER_ANY_ENDING = re.compile(r"(?i)wandb: |\b(?:job|script)\b|(?:finished|done|completed?) (?:at|on)\b")


def is_printed_after_any_ending(finish_line: str) -> bool:
    """Return True for a line that a batch script or wandb may print even if the job has failed."""
    return bool(_AFTER_ANY_ENDING.search(finish_line))


def looks_like_step(text: str) -> bool:
    return bool(_PROGRESS_BAR.search(text) or _STEP.search(text))


def find_steps(window: LogWindow) -> Iterator[int]:
    """Yield the offset of each line that reports a new step.

    Such a line is a progress bar, or differs from another line only in its numbers. A line that repeats the previous
    one of its form does not count, and neither does a bar that is drawn again at the same step.
    """
    by_shape: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for line in [] if window.is_reversed else window.lines:
        text = line.text[:_MAX_LINE_CHARS]
        if bar := _PROGRESS_BAR.search(text):
            if not _PREPARATION.search(text):
                by_shape[""].append((line.offset, bar[1]))
        elif _STEP.search(text) and not _NOT_A_STEP.search(text):
            by_shape["".join(filter(str.isalpha, text))[:_SHAPE_LETTERS] or "row"].append((line.offset, text))
    for shape, lines in by_shape.items():
        offsets = [next(copies)[0] for _, copies in groupby(sorted(lines), key=itemgetter(1))]
        if len(offsets) > 1 if shape else not _counts_down([text for _, text in sorted(lines)]):
            yield from (window.raw.offset + offset for offset in offsets)


def _counts_down(bars: list[str]) -> bool:
    """Return True if each progress bar is behind the one before it, as in a log that has its newest line first."""
    steps = [int(bar.partition("/")[0].rstrip("it")) for bar in bars]
    return len(steps) > 1 and all(step > following for step, following in pairwise(steps))


def find_finish_lines(window: LogWindow, has_steps: bool) -> Iterator[Quote]:
    """Yield each line which says that training, or the whole job, has finished."""
    starts = [match.start() for match in _LIBRARY_FINISHED.finditer(window.text)]
    sentences = [match.start() for match in _SCRIPT_FINISHED.finditer(window.text)]
    if window.raw.is_last and has_steps:
        tail = "\n".join(window.text[-_LAST_LINES * _MAX_LINE_CHARS :].split("\n")[-_LAST_LINES:])
        sentences += [match.end() - 1 for match in _LAST_WORDS.finditer(window.text, len(window.text) - len(tail))]
    starts += [start for start in sentences if not _ABOUT_A_PART.search(window.quote_at_index(start).text)]
    return map(window.quote_at_index, starts)
