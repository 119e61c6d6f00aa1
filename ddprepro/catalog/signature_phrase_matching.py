"""Searching for a signature's phrases in text that was wrapped, quoted again or rendered as Markdown.

Both the phrase and the text are normalized first. That removes every character that such handling can add, change or
lose: only ASCII letters, digits and `. , ( ) [ ]` remain.
"""

import re
import string
from collections.abc import Iterator
from functools import cache, cached_property

from ddprepro.catalog.signature import PLACEHOLDER

KEPT_CHARACTERS = re.compile(r"[A-Za-z0-9.,()\[\]]+")
_DROPPED_BYTES = bytes(code for code in range(128) if not KEPT_CHARACTERS.match(chr(code)))
_NON_LETTER_BYTES = bytes(code for code in range(128) if chr(code) not in string.ascii_letters)
_PLACEHOLDER_REGEX = {"{n}": r"\d{1,20}", "{name}": r"[A-Za-z0-9.]{0,200}?", "{...}": r".{0,200}?"}
_MIN_FRAGMENT_CHARS = 8
_MIN_TRUNCATED_CHARS = 16  # of a phrase's last literal part, if only its last word is incomplete
_MIN_GUESSED_CHARS = 28  # of a phrase, if more than that is missing
_MAX_TAIL_CHARS = 600


def normalize(text: str) -> str:
    return text.encode("ascii", "ignore").translate(None, _DROPPED_BYTES).decode()


def letters_only(text: str) -> bytes:
    return text.encode("ascii", "ignore").translate(None, _NON_LETTER_BYTES)


class Phrase:
    """One phrase of a signature, prepared for searching in normalized text.

    Every log is tested against about a thousand phrases, so the work for each is small. Most have no placeholder,
    and a regular expression is compiled only if the log contains the phrase's longest literal part.
    """

    def __init__(self, text: str, first_letter: str = "") -> None:
        self._text = text
        self.first_letter = first_letter  # the optional letter before `text`; see compile_message
        self.must_end_word = text.endswith(("'", '"'))
        self.has_placeholder = "{" in text
        if self.has_placeholder:
            self._parts = [part if part in _PLACEHOLDER_REGEX else normalize(part) for part in PLACEHOLDER.split(text)]
            self._longest_literal = max(self._parts[::2], key=lambda part: len(letters_only(part)))
        else:
            self._longest_literal = normalize(text)
            self._parts = [self._longest_literal]

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return re.compile("".join(_PLACEHOLDER_REGEX.get(part) or re.escape(part) for part in self._parts))

    def spans(self, normalized: str) -> Iterator[tuple[int, int]]:
        """Yield the start and the end of each occurrence of the phrase."""
        if self._longest_literal in normalized:
            yield from (match.span() for match in self._pattern.finditer(normalized))

    def find_truncated(self, normalized: str) -> tuple[int, bool] | None:
        """Find the phrase at the end of a text that stops in the middle of it.

        Return the start of the phrase, and whether only the end of its last word is missing.
        """
        last_part = self._parts[-1]
        tail = normalized[-_MAX_TAIL_CHARS:].rstrip(".")
        if len(last_part) < _MIN_TRUNCATED_CHARS or (part_start := tail.rfind(last_part[:_MIN_TRUNCATED_CHARS])) < 0:
            return None
        missing = last_part[len(tail) - part_start :]
        starts = [start for start, end in self.spans(tail + missing) if missing and end == len(tail + missing)]
        is_nearly_complete = len(missing) < len(normalize(self._text.split()[-1])) - 1
        if not starts or not (is_nearly_complete or len(tail) - starts[0] >= _MIN_GUESSED_CHARS):
            return None
        return max(0, len(normalized) - _MAX_TAIL_CHARS) + starts[0], is_nearly_complete

    def fragments(self) -> list[bytes]:
        """Return the letters that the prefilter searches for.

        A long phrase gives two halves. If a line break puts a log prefix inside the phrase, one half stays intact.
        """
        letters = letters_only(self._longest_literal)
        middle = len(letters) // 2
        return [letters[:middle], letters[middle:]] if middle >= _MIN_FRAGMENT_CHARS else [letters]


_compile_phrase = cache(Phrase)


@cache
def compile_message(text: str) -> Phrase:
    """Return the phrase for an error message. Its first letter is optional, because a paste may have lost it."""
    return Phrase(text[1:], text[0]) if text[:1].isalpha() else Phrase(text)


def find_any(phrases: list[str], normalized: str, offset: int = 0) -> int | None:
    """Return `offset` plus the position of the first of the phrases that the text contains, or None."""
    return next((offset + start for text in phrases for start, _ in _compile_phrase(text).spans(normalized)), None)
