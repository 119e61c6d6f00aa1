"""Replaces tokens and passwords with *** in the text from a job that ddprepro stores or reports."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from os.path import commonprefix
from typing import Any, TypeVar

T = TypeVar("T")
MASK = "***"
_MIN_SECRET_CHARACTERS = 6  # a shorter value, such as "1" or "true", also occurs in ordinary text

# Services give their tokens a fixed prefix so that they can be recognised.
_PREFIXED_TOKEN = re.compile(
    r"(?<![A-Za-z0-9])(?:"
    r"(?:hf|gh[pousr]|npm|gsk)_[A-Za-z0-9]{16,}|(?:github_pat|wandb_v1)_\w{16,}"
    r"|(?:sk|glpat|nvapi|pypi|xox[abprs])-(?=[\w-]{0,200}\d)[\w-]{20,}"
    r"|A[KS]IA[A-Z0-9]{16}\b|AIza[\w-]{30,}|ya29\.[\w-]{20,}|dapi[0-9a-f]{32}|eyJ[\w-]{8,2000}\.eyJ[\w.-]+)"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?:[A-Za-z0-9+/=\s]|\\n)+"
)
_SECRET_IN_CONTEXT = re.compile(
    r"://[^\s/:@]{0,200}:(?P<url_password>[^\s/]{1,500})@"
    r"|://[\w.%-]{0,200}:(?P<shortened_url_password>(?!\d+[)\]>'\"]*\.\.\.)[^\s/@]{1,500}?)\.\.\."
    r"|://(?P<url_token>[\w-]{20,500})@"
    r"|[?&](?i:[\w-]{0,20}(?:signature|credential|token)|sig|key)=(?P<query>[^\s&'\"]+)"
    r"|(?i:\bbearer|authorization\W{1,4}(?:basic|token)) (?P<header>(?=[\w.~+/-]{0,200}[\d=A-Z])[\w.~+/=-]{8,})"
    r"|\blogin (?:--\w+ )?(?P<login>(?=[\w-]{0,200}\d)[\w-]{20,})"
    r"|\bcurl\b[^\n]{0,200}? (?:-u|--user) ['\"]?[^\s:]{1,200}:(?P<curl>[^\s'\"]+)"
)
_PASSWORD = r"pass(?:word|wd|phrase)|[_-]pass|[_-]pwd|secret|(?:api|access|secret|private|account|wandb)[_.-]?key"
_TOKEN = r"token|key|auth"
_SECRET_NAME = re.compile(rf"(?i)(?:{_PASSWORD}|token)$")
# Names that only look secret: a tokenizer's special tokens, forward and backward passes, and boolean options.
_ORDINARY_NAME = re.compile(
    r"(?i)(?:^|[^a-z])(?:(?:pad|eos|bos|unk|sep|cls|mask|start|end|stop|next|last|first|per|special|image)[_-]?token"
    r"|(?:forward|backward|first|second|single|one|two|multi)[_-]pass|(?:use|no|has)[_-][\w-]+)$"
)
# What may be between a name and its string in source code: a type, a line break, or the other arguments of a call.
_BEFORE_LITERAL = (
    r"(?:['\"],[^()]{0,300}?\bdefault ?=|(?P<lookup>['\"],)|: [\w\[\]|. ]{1,40}=|['\"]?\]?\s{0,40}[=:])"
    r"\s{0,100}(?:\(\s{0,100})?(?=['\"])"
)
_LOOKUP_CALL = re.compile(r"(?:get|getenv|putenv|setdefault)\(\s*['\"][\w.-]*$")
_NAMED_VALUE = re.compile(
    rf"(?i:(?P<password>{_PASSWORD})|{_TOKEN})(?P<separator>{_BEFORE_LITERAL}|['\"]?\]?(?: ?[=:] ?| +))"
    r"(?:(?P<quote>['\"])(?P<quoted>[^\n]{1,500}?)(?P=quote)|(?P<bare>(?![=:-])[^\s'\"]{1,100}))"
)
_WORD = re.compile(r"[^\s'\"]+")
_NAME_END = re.compile(r"[\w.-]*$")
_PLACEHOLDER_OR_CODE = re.compile(r"(?i)(?:none|null|true|false|str|\*+|\$\{?\w+\}?|<.*>)\W*$|[A-Za-z_][\w.]*[(\[]")
_RANDOM_STRING = re.compile(r"(?=[^\d]*\d)(?=[^A-Za-z]*[A-Za-z])[A-Za-z0-9+/=]{32,}\W*$")
_NUMBER = re.compile(r"[\d.,]+(e[-+]?\d+)?[a-z/]{0,4}\W*$")
_IDENTIFIER = re.compile(r"[A-Za-z_.]+\W*$")
# The fields of events, recordings and reports that hold text from the job. The others hold names and checksums.
_TEXT_FIELDS = {
    *("message", "source", "problem", "path", "key", "keys", "stderr", "command"),
    *("evidence", "text", "facts", "recovered_from", "last_places", "left_open"),
}


def _is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _ORDINARY_NAME.search(name)


def _is_secret_argument_name(name: str) -> bool:
    """Return True if the part before `=` in a command's argument names a secret. The whole rest is then its value."""
    return bool(_NAME_END.fullmatch(name)) and _is_secret_name(name)


def _is_secret_value(match: re.Match[str]) -> bool:
    """Return True if a match of _NAMED_VALUE is a secret, and not prose or code such as `token = tokenizer(text)`."""
    before = match.string[max(0, match.start() - 120) : match.start("separator")]
    name = _NAME_END.findall(before)[0]
    value = match["quoted"] or match["bare"]
    if _PLACEHOLDER_OR_CODE.match(value) or (match["lookup"] and not _LOOKUP_CALL.search(before)):
        return False
    if _RANDOM_STRING.match(value):
        return True
    if not _is_secret_name(name):
        return False
    if name.startswith("-") or (name.isupper() and match["separator"] == "="):  # an option, or a shell's variable
        return True
    if match["separator"].strip(" '\"]") == "":
        return False
    if match["password"]:
        return bool(match["quoted"]) or match["separator"] != " = " or not _IDENTIFIER.match(value)
    return len(value) >= 8 and not _NUMBER.match(value) and (bool(match["quoted"]) or not _IDENTIFIER.match(value))


def _secret_spans(text: str) -> list[tuple[int, int]]:
    """Return the start and the end of each secret that can be recognised by its form or by the name before it."""
    spans = [match.span() for match in _PREFIXED_TOKEN.finditer(text)]
    spans += [match.span(match.lastgroup or 0) for match in _SECRET_IN_CONTEXT.finditer(text)]
    position = 0
    while match := _NAMED_VALUE.search(text, position):
        position = match.end("separator")
        if _is_secret_value(match):
            start = match.start("quoted" if match["quoted"] else "bare")
            value = match["quoted"] or next(_WORD.finditer(text, start))[0].rstrip(",;)}")
            position = start + len(value)
            spans.append((start, position))
    return spans


class Masker:
    """Masks text that looks like a secret, and every copy of a secret value in the job's command or environment."""

    def __init__(self, command: Sequence[str] = (), variables: Mapping[str, str] | None = None) -> None:
        values = {value for name, value in (variables or {}).items() if _is_secret_name(name)}
        values.update(command[index] for index in self._secret_positions(command))
        pairs = (word.partition("=") for word in command)
        values.update(value for name, _, value in pairs if _is_secret_argument_name(name))
        values.update(word[start:end] for word in command for start, end in _secret_spans(word))
        values |= {value.replace("'", "'\"'\"'") for value in values}  # as shlex.join writes it
        known = sorted((value for value in values if len(value) >= _MIN_SECRET_CHARACTERS), key=len, reverse=True)
        # A password such as "distributed" must not change the words and paths that contain it.
        self._known = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, known))})(?![\w/])") if known else None
        self._known_values = known

    @staticmethod
    def _secret_positions(command: Sequence[str]) -> set[int]:
        """Return the positions of the words that follow an option such as --password."""
        return {
            index
            for index, word in enumerate(command[1:], 1)
            if command[index - 1].startswith("-") and _is_secret_name(command[index - 1]) and not word.startswith("--")
        }

    def _shortened_spans(self, text: str) -> Iterator[tuple[int, int]]:
        """Yield each start of a known value that the text holds because it was shortened, at its end or at "..."."""
        for value in (value for value in self._known_values if value[:_MIN_SECRET_CHARACTERS] in text):
            for match in re.finditer(rf"(?<!\w)(?={re.escape(value[:_MIN_SECRET_CHARACTERS])})", text):
                start = match.start()
                end = start + len(commonprefix([value, text[start : start + len(value)]]))  # noqa: RUF071 (text, not paths)
                if end - start < len(value) and text[end : end + 3] in ("", "..."):
                    yield start, end

    def text(self, text: str, keep_lines: bool = False) -> str:
        """Return the text with its secrets masked. With `keep_lines`, each line keeps its number."""
        spans = _secret_spans(text) + [match.span() for match in (self._known.finditer(text) if self._known else ())]
        spans += self._shortened_spans(text)
        parts = []
        position = 0
        for start, end in sorted(spans):
            if start >= position:
                parts += [text[position:start], MASK]
            if keep_lines:
                parts.append("\n" * text.count("\n", max(start, position), end))
            position = max(position, end)
        return "".join(parts) + text[position:]

    def command(self, command: Sequence[str]) -> list[str]:
        """Return the command with its secrets masked. An earlier word can show that a later word is a secret."""
        secret_positions = self._secret_positions(command)
        masked = []
        for index, word in enumerate(command):
            context = " ".join([*command[max(0, index - 3) : index], ""])
            is_secret = any(start >= len(context) for start, _ in _secret_spans(context + word))
            name, _, value = word.partition("=")
            masked_word = f"{name}={MASK}" if value and _is_secret_argument_name(name) else self.text(word)
            masked.append(MASK if index in secret_positions or (is_secret and masked_word == word) else masked_word)
        return masked

    def fields(self, value: T, is_text: bool = False) -> T:
        """Return a copy of a dataclass, or of a list of them, in which the job's text is masked at any depth."""
        masked: Any = value
        if isinstance(value, str):
            masked = self.text(value) if is_text else value
        elif isinstance(value, list) and value and not isinstance(value[0], int):
            masked = [self.fields(item, is_text) for item in value]
        elif is_text and isinstance(value, tuple):
            masked = tuple(self.fields(item, is_text) for item in value)
        elif isinstance(value, dict):
            masked = {key: self.fields(item) for key, item in value.items()}
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            names = [field.name for field in dataclasses.fields(value)]
            masked = type(value)(**{name: self.fields(getattr(value, name), name in _TEXT_FIELDS) for name in names})
        return masked  # type: ignore[no-any-return]
