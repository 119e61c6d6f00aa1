"""Looking up cases and known errors by id, path, tag or search word, in the built-in catalog or a user's folder."""

import functools
import os
import re
import shlex
from collections import UserList
from collections.abc import Sequence
from pathlib import Path

from ddprepro.catalog.case import Case, load_case
from ddprepro.catalog.known_error import KnownError, load_known_error
from ddprepro.errors import UsageError, did_you_mean

_PACKAGE = Path(__file__).resolve().parent.parent
BUILT_IN_CATALOG = _PACKAGE / "cases" if (_PACKAGE / "cases").is_dir() else _PACKAGE.parent / "cases"
_KNOWN_ERRORS_FOLDER = "known"

CatalogItem = Case | KnownError

# The headings under which cases are listed, by tag. A case belongs to the first group whose tag it has.
GROUPS = {
    "forum": "Five failures from the PyTorch forum",
    "thread": "Related failures from the same forum threads",
    "error": "Errors",
    "hang": "Hangs",
    "silent": "Wrong results with no error",
    "": "Other cases",
}


class UnknownIdError(UsageError):
    """No case or known error has the given id."""


def group_of(case: Case) -> str:
    return next((tag for tag in GROUPS if tag in case.record.tags), "")


def is_built_in(item: CatalogItem) -> bool:
    return item.folder.parent in (BUILT_IN_CATALOG.resolve(), BUILT_IN_CATALOG.resolve() / _KNOWN_ERRORS_FOLDER)


def command_line_name(item: CatalogItem) -> str:
    """Return the command-line argument that names the item: its id if it is built in, and otherwise its path."""
    return item.id if is_built_in(item) else shlex.quote(str(item.folder))


def normalize_id(name: str) -> str:
    """Normalize a name that the user typed, so that `Port-In-Use` finds `port_in_use`."""
    return name.lower().replace("-", "_")


def _case_folders(cases_dir: Path | None) -> dict[str, Path]:
    """Return the folder of each case by its id.

    A folder that has a broken.py but no case.toml is included, so that the mistake is reported and not hidden.
    """
    root = (cases_dir or BUILT_IN_CATALOG).resolve()
    if not root.is_dir():
        raise UsageError(f"--cases-dir {cases_dir} is not a folder")
    subfolders = sorted({path.parent for name in ("case.toml", "broken.py") for path in root.glob(f"*/{name}")})
    by_id: dict[str, Path] = {}
    for folder in [root] if (root / "case.toml").is_file() else subfolders:
        first = by_id.setdefault(normalize_id(folder.name), folder)
        if first != folder:
            raise UsageError(f"{first} and {folder} have the same case id; rename one of them")
    if not by_id and not _known_error_folders(root):
        raise UsageError(f"{root} contains no case folders; create one with 'ddprepro new'")
    return by_id


def _known_error_folders(cases_dir: Path | None) -> list[Path]:
    root = (cases_dir or BUILT_IN_CATALOG).resolve()
    return sorted(filter(is_known_error_folder, root.glob(f"{_KNOWN_ERRORS_FOLDER}/*")))


def is_known_error_folder(folder: Path) -> bool:
    """Return True if the folder holds a known error: it is under known/, and has a case.toml but no scripts."""
    has_record = (folder / "case.toml").is_file()
    return folder.parent.name == _KNOWN_ERRORS_FOLDER and has_record and not any(folder.glob("*.py"))


def _load_known_errors(cases_dir: Path | None) -> list[KnownError]:
    """Return the known errors of a folder, or of the built-in catalog, with the highest precedence first."""
    known_errors = [load_known_error(folder, trusted=not cases_dir) for folder in _known_error_folders(cases_dir)]
    return sorted(known_errors, key=lambda known_error: -known_error.record.precedence)


@functools.cache
def built_in_known_errors() -> list[KnownError]:
    return _load_known_errors(None)


def all_cases(cases_dir: Path | None = None) -> list[Case]:
    """Return the cases of a folder, or of the built-in catalog, sorted by group and id."""
    cases = [load_case(folder, trusted=cases_dir is None) for folder in _case_folders(cases_dir).values()]
    return sorted(cases, key=lambda case: (list(GROUPS).index(group_of(case)), case.id))


def load_folder(cases_dir: Path | None) -> list[CatalogItem]:
    """Return the cases and then the known errors of one folder, or of the built-in catalog."""
    return [*all_cases(cases_dir), *_load_known_errors(cases_dir)]


def all_catalog_items(cases_dir: Path | None = None) -> list[CatalogItem]:
    """Return the user's cases and known errors, and then the built-in ones whose ids the user has not taken."""
    user_items = load_folder(cases_dir) if cases_dir else []
    user_ids = {item.id for item in user_items}
    if len(user_ids) < len(user_items):
        raise UsageError(f"a case and a known error in {cases_dir} have the same id; rename one of them")
    for item in user_items:
        item.page()  # reports a page that is not UTF-8 now, and not after the user's job has run
    built_in: list[CatalogItem] = [*all_cases(), *built_in_known_errors()]
    return user_items + [item for item in built_in if item.id not in user_ids]


class BuiltInCatalog(UserList[CatalogItem]):
    """The built-in cases and known errors, which are read on first use. A job without findings never needs them."""

    def __init__(self) -> None:
        pass

    @functools.cached_property
    def data(self) -> list[CatalogItem]:  # type: ignore[override]
        return all_catalog_items()


def find_catalog_item(name: str, cases_dir: Path | None = None, other_ids: Sequence[str] = ()) -> CatalogItem:
    """Return the case or known error that has this id, or that is in this folder.

    A case's id takes priority over a folder of the same name; write ./name for the folder. A folder that has a
    case.toml takes priority over the id of a known error.

    `other_ids` are ids that the caller looks up by itself, such as those of rules. They are suggested for a typo, and
    a folder with such a name, for example a recording, is ignored unless it has a case.toml.
    """
    item_id = normalize_id(name)
    cases = _case_folders(cases_dir)
    if item_id in cases:
        return load_case(cases[item_id])
    known_errors = {normalize_id(folder.name): folder for folder in _known_error_folders(cases_dir)}
    path = Path(os.path.expanduser(name))  # Path.expanduser raises for an unknown user
    if item_id in known_errors and not (path / "case.toml").is_file():
        return load_known_error(known_errors[item_id])
    is_other_id = item_id in other_ids and not (path / "case.toml").is_file()
    if (name and path.is_dir() and not is_other_id) or (path.name == "case.toml" and path.is_file()):
        folder = path.resolve() if path.is_dir() else path.resolve().parent
        return load_known_error(folder) if is_known_error_folder(folder) else load_case(folder)
    if "/" in name:
        raise UsageError(f"{name} is not a case folder")
    hint = did_you_mean(item_id, [*cases, *known_errors, *other_ids]) or "; 'ddprepro list' shows all cases"
    raise UnknownIdError(f"unknown case '{name}'{hint}")


def find_case(name: str, cases_dir: Path | None = None) -> Case:
    item = find_catalog_item(name, cases_dir)
    if isinstance(item, KnownError):
        command = f"ddprepro explain {command_line_name(item)}"
        raise UsageError(f"{item.id} is a known error, which has no scripts; see: {command}")
    return item


def named_cases(names: Sequence[str], cases_dir: Path | None = None) -> list[Case]:
    """Return the cases that have these ids or paths, in order and without duplicates."""
    cases: dict[str, Case] = {}
    for case in (find_case(name, cases_dir) for name in names):
        if cases.setdefault(case.id, case).folder != case.folder:
            raise UsageError(f"{cases[case.id].folder} and {case.folder} have the same case id; rename one of them")
    return list(cases.values())


def check_tags(tags: Sequence[str], items: Sequence[CatalogItem]) -> None:
    """Raise UsageError for a tag that none of the items has."""
    existing = sorted({tag for item in items for tag in item.record.tags})
    for tag in tags:
        if tag not in existing:
            hint = did_you_mean(tag, existing) or f"; tags: {', '.join(existing) or 'none'}"
            raise UsageError(f"no case has the tag '{tag}'{hint}")


def _matches_tags(item: CatalogItem, tags: Sequence[str]) -> bool:
    """Return True if the item has any of the tags, or if no tags are given."""
    return not tags or bool(set(tags) & set(item.record.tags))


def choose_cases(
    names: Sequence[str] | None, tags: Sequence[str], excluded: Sequence[str], cases_dir: Path | None
) -> list[Case]:
    """Return the named cases. If `names` is None, return the cases that have any of the tags and are not excluded."""
    if names is None:
        cases = all_cases(cases_dir)
        check_tags(tags, cases)
        excluded_ids = {case.id for case in named_cases(excluded, cases_dir)}
        chosen = [case for case in cases if case.id not in excluded_ids and _matches_tags(case, tags)]
    elif tags or excluded:
        raise UsageError("name cases, or use --tag and --exclude, but not both")
    else:
        chosen = named_cases(names, cases_dir)
    if not chosen:
        raise UsageError("no case is selected; 'ddprepro list' shows all cases")
    return chosen


def search(word: str, tags: Sequence[str], cases_dir: Path | None) -> list[CatalogItem]:
    """Return the items that have any of the tags, and that mention the word in their id, title, tags or page.

    A match must begin at the start of a word. Otherwise "hang" would find every "change".
    """
    items = load_folder(cases_dir)
    check_tags(tags, items)
    pattern = re.compile(rf"(?<![a-z]){re.escape(normalize_id(word))}")
    results = []
    for item in items:
        fields = [item.id, item.record.title, *item.record.tags]
        if _matches_tags(item, tags) and pattern.search(normalize_id(" ".join([*fields, item.page()]))):
            results.append(item)
    if not results:
        raise UsageError(f"no case mentions '{word}'; 'ddprepro list' shows all cases")
    return results
