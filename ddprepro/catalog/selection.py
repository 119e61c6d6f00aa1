"""Finding cases, and choosing among them."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from ddprepro.catalog.case import Case, load_case
from ddprepro.errors import UsageError, suggestion

_PACKAGE = Path(__file__).resolve().parent.parent
BUILT_IN = _PACKAGE / "cases" if (_PACKAGE / "cases").is_dir() else _PACKAGE.parent / "cases"

# A case belongs to the first group whose tag it has.
GROUPS = {
    "forum": "The five forum failures",
    "thread": "In and behind those threads",
    "error": "Errors",
    "hang": "Hangs",
    "silent": "Silent faults",
    "": "Other cases",
}


def group_of(case: Case) -> str:
    return next((tag for tag in GROUPS if tag in case.record.tags), "")


def is_built_in(case: Case) -> bool:
    return case.folder.parent == BUILT_IN.resolve()


def reference(case: Case) -> str:
    """How to name the case on a command line."""
    return case.id if is_built_in(case) else shlex.quote(str(case.folder))


def _key(name: str) -> str:
    return name.lower().replace("-", "_")


def _folders(cases_dir: Path | None) -> dict[str, Path]:
    root = (cases_dir or BUILT_IN).resolve()
    if not root.is_dir():
        raise UsageError(f"--cases-dir {cases_dir} is not a folder")
    found: dict[str, Path] = {}
    # A folder with a broken script but no record is a case with a mistake in it, not something to pass over.
    records = sorted({path.parent for name in ("case.toml", "broken.py") for path in root.glob(f"*/{name}")})
    for folder in [root] if (root / "case.toml").is_file() else records:
        if found.setdefault(_key(folder.name), folder) != folder:
            raise UsageError(f"{found[_key(folder.name)]} and {folder} have the same case id")
    if not found:
        raise UsageError(f"{root} holds no case folders")
    return found


def all_cases(cases_dir: Path | None = None) -> list[Case]:
    cases = [load_case(folder, trusted=cases_dir is None) for folder in _folders(cases_dir).values()]
    return sorted(cases, key=lambda case: (list(GROUPS).index(group_of(case)), case.id))


def find_case(name: str, cases_dir: Path | None = None) -> Case:
    """A case by its id, or by the path of its folder. An id wins, so write ./name for a folder of the same name."""
    folders = _folders(cases_dir)
    if _key(name) in folders:
        return load_case(folders[_key(name)])
    path = Path(name).expanduser()
    if name and path.is_dir():
        return load_case(path.resolve())
    if path.name == "case.toml" and path.is_file():
        return load_case(path.resolve().parent)
    if "/" in name:
        raise UsageError(f"{name} is not a case folder")
    raise UsageError(f"unknown case '{name}'" + (suggestion(_key(name), folders) or "; 'ddprepro list' shows them all"))


def named_cases(names: Sequence[str], cases_dir: Path | None = None) -> list[Case]:
    cases: dict[str, Case] = {}
    for case in (find_case(name, cases_dir) for name in names):
        if cases.setdefault(case.id, case).folder != case.folder:
            raise UsageError(f"{cases[case.id].folder} and {case.folder} have the same case id")
    return list(cases.values())


def select_cases(tags: Sequence[str] = (), excluded: Sequence[str] = (), cases_dir: Path | None = None) -> list[Case]:
    """The cases that have any of the tags, less the excluded ones."""
    cases = all_cases(cases_dir)
    known = sorted({tag for case in cases for tag in case.record.tags})
    for tag in tags:
        if tag not in known:
            raise UsageError(f"no case has the tag '{tag}'" + (suggestion(tag, known) or f"; tags: {', '.join(known)}"))
    left_out = {case.id for case in named_cases(excluded, cases_dir)}
    chosen = [case for case in cases if case.id not in left_out and (not tags or set(tags) & set(case.record.tags))]
    if not chosen:
        raise UsageError("no case is selected")
    return chosen


def search_cases(cases: list[Case], word: str) -> list[Case]:
    def text_of(case: Case) -> str:
        return _key(" ".join([case.id, case.record.title, *case.record.tags, case.page()]))

    # From the start of a word, or 'hang' would find every 'change'.
    sought = re.compile(rf"(?<![a-z]){re.escape(_key(word))}")
    found = [case for case in cases if sought.search(text_of(case))]
    if not found:
        raise UsageError(f"no case mentions '{word}'")
    return found
