"""Finding cases and entries, and choosing among them."""

import functools
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from ddprepro.catalog.case import Case, load_case
from ddprepro.catalog.known_error import KnownError, load_entry
from ddprepro.errors import UsageError, suggestion

_PACKAGE = Path(__file__).resolve().parent.parent
BUILT_IN = _PACKAGE / "cases" if (_PACKAGE / "cases").is_dir() else _PACKAGE.parent / "cases"
_ENTRIES = "known"  # the folder, beside the cases, that holds them

CatalogItem = Case | KnownError

# A case belongs to the first group whose tag it has.
GROUPS = {
    "forum": "The five forum failures",
    "thread": "In and behind those threads",
    "error": "Errors",
    "hang": "Hangs",
    "silent": "Silent faults",
    "": "Other cases",
}


class UnknownId(UsageError):
    """No case or entry has this name."""


def group_of(case: Case) -> str:
    return next((tag for tag in GROUPS if tag in case.record.tags), "")


def is_built_in(known: CatalogItem) -> bool:
    return known.folder.parent in (BUILT_IN.resolve(), BUILT_IN.resolve() / _ENTRIES)


def reference(known: CatalogItem) -> str:
    """How to name it on a command line."""
    return known.id if is_built_in(known) else shlex.quote(str(known.folder))


def as_id(name: str) -> str:
    return name.lower().replace("-", "_")


def _folders(cases_dir: Path | None) -> dict[str, Path]:
    root = (cases_dir or BUILT_IN).resolve()
    if not root.is_dir():
        raise UsageError(f"--cases-dir {cases_dir} is not a folder")
    found: dict[str, Path] = {}
    # A folder with a broken script but no record is a case with a mistake in it, not something to pass over.
    records = sorted({path.parent for name in ("case.toml", "broken.py") for path in root.glob(f"*/{name}")})
    for folder in [root] if (root / "case.toml").is_file() else records:
        if found.setdefault(as_id(folder.name), folder) != folder:
            raise UsageError(f"{found[as_id(folder.name)]} and {folder} have the same case id")
    if not found and not _entry_folders(root):
        raise UsageError(f"{root} holds no case folders")
    return found


def _entry_folders(root: Path) -> list[Path]:
    return sorted(filter(is_an_entry, root.glob(f"{_ENTRIES}/*")))


def is_an_entry(folder: Path) -> bool:
    return folder.parent.name == _ENTRIES and (folder / "case.toml").is_file() and not any(folder.glob("*.py"))


def all_entries(cases_dir: Path | None = None) -> list[KnownError]:
    """The most telling first."""
    entries = [
        load_entry(folder, trusted=not cases_dir) for folder in _entry_folders((cases_dir or BUILT_IN).resolve())
    ]
    return sorted(entries, key=lambda entry: -entry.record.precedence)


@functools.cache
def built_in_known_errors() -> list[KnownError]:
    return all_entries()


def all_catalog_items(cases_dir: Path | None = None) -> list[CatalogItem]:
    """The cases and entries of a user's folder, and then the catalog's, less those whose ids the user has taken."""
    own: list[CatalogItem] = [*all_cases(cases_dir), *all_entries(cases_dir)] if cases_dir else []
    taken = {known.id for known in own}
    if len(taken) < len(own):
        raise UsageError(f"a case and an entry in {cases_dir} have the same id")
    built_in: list[CatalogItem] = [*all_cases(), *built_in_known_errors()]
    return own + [known for known in built_in if known.id not in taken]


def all_cases(cases_dir: Path | None = None) -> list[Case]:
    cases = [load_case(folder, trusted=cases_dir is None) for folder in _folders(cases_dir).values()]
    return sorted(cases, key=lambda case: (list(GROUPS).index(group_of(case)), case.id))


def find_catalog_item(name: str, cases_dir: Path | None = None, other_ids: Sequence[str] = ()) -> CatalogItem:
    """By its id, or by the path of its folder. An id wins, so write ./name for a folder of the same name."""
    folders = _folders(cases_dir)
    if as_id(name) in folders:
        return load_case(folders[as_id(name)])
    entries = {as_id(folder.name): folder for folder in _entry_folders((cases_dir or BUILT_IN).resolve())}
    path = Path(os.path.expanduser(name))  # Path.expanduser raises for an unknown user
    # Entries came after cases, so a case's folder that shares a name with one keeps its meaning.
    if as_id(name) in entries and not (path / "case.toml").is_file():
        return load_entry(entries[as_id(name)])
    is_a_namesake = as_id(name) in other_ids and not (path / "case.toml").is_file()  # such as a recording
    if (name and path.is_dir() and not is_a_namesake) or (path.name == "case.toml" and path.is_file()):
        folder = path.resolve() if path.is_dir() else path.resolve().parent
        return load_entry(folder) if is_an_entry(folder) else load_case(folder)
    if "/" in name:
        raise UsageError(f"{name} is not a case folder")
    hint = suggestion(as_id(name), [*folders, *entries, *other_ids]) or "; 'ddprepro list' shows them all"
    raise UnknownId(f"unknown case '{name}'{hint}")


def find_case(name: str, cases_dir: Path | None = None) -> Case:
    known = find_catalog_item(name, cases_dir)
    if isinstance(known, KnownError):
        raise UsageError(f"{known.id} can be recognised, but has no scripts; see: ddprepro explain {reference(known)}")
    return known


def named_cases(names: Sequence[str], cases_dir: Path | None = None) -> list[Case]:
    cases: dict[str, Case] = {}
    for case in (find_case(name, cases_dir) for name in names):
        if cases.setdefault(case.id, case).folder != case.folder:
            raise UsageError(f"{cases[case.id].folder} and {case.folder} have the same case id")
    return list(cases.values())


def check_tags(tags: Sequence[str], among: Sequence[CatalogItem]) -> None:
    known = sorted({tag for one in among for tag in one.record.tags})
    for tag in tags:
        if tag not in known:
            hint = suggestion(tag, known) or f"; tags: {', '.join(known) or 'none'}"
            raise UsageError(f"no case has the tag '{tag}'{hint}")


def _has_any(known: CatalogItem, tags: Sequence[str]) -> bool:
    return not tags or bool(set(tags) & set(known.record.tags))


def select_cases(tags: Sequence[str] = (), excluded: Sequence[str] = (), cases_dir: Path | None = None) -> list[Case]:
    """The cases that have any of the tags, less the excluded ones."""
    cases = all_cases(cases_dir)
    check_tags(tags, cases)
    left_out = {case.id for case in named_cases(excluded, cases_dir)}
    chosen = [case for case in cases if case.id not in left_out and _has_any(case, tags)]
    if not chosen:
        raise UsageError("no case is selected")
    return chosen


def choose_cases(
    names: Sequence[str] | None, tags: Sequence[str], excluded: Sequence[str], cases_dir: Path | None
) -> list[Case]:
    if names is None:
        return select_cases(tags, excluded, cases_dir)
    if tags or excluded:
        raise UsageError("name cases, or use --tag and --exclude, but not both")
    if not names:
        raise UsageError("no case is selected")
    return named_cases(names, cases_dir)


def search(word: str, tags: Sequence[str], cases_dir: Path | None) -> list[CatalogItem]:
    def text_of(known: CatalogItem) -> str:
        return as_id(" ".join([known.id, known.record.title, *known.record.tags, known.page()]))

    among: list[CatalogItem] = [*all_cases(cases_dir), *all_entries(cases_dir)]
    check_tags(tags, among)
    # From the start of a word, or 'hang' would find every 'change'.
    sought = re.compile(rf"(?<![a-z]){re.escape(as_id(word))}")
    found = [known for known in among if _has_any(known, tags) and sought.search(text_of(known))]
    if not found:
        raise UsageError(f"no case mentions '{word}'")
    return found
