"""Loading a case from its folder. A case is a failure that has a broken script, and usually a fixed script."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from ddprepro.catalog.case_files import CatalogFolder, read_record, read_text
from ddprepro.catalog.case_toml_schema import (
    CaseRecord,
    ExpectFinding,
    ExpectHang,
    ExpectWrongResult,
    Launcher,
    Requirements,
    ScriptOptions,
)
from ddprepro.errors import UsageError

_SCRIPT_NAME = re.compile(r"broken|fixed|(fixed|control)_\w+")


@dataclass(frozen=True)
class Script:
    """One script of a case. An option that the script does not set has the case's value."""

    name: str
    path: Path
    does: str  # what it does differently from the broken script
    launcher: Launcher
    cells: list[str] | None
    shm_size: str | None
    requires: Requirements
    ranks: int | None = None
    args: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    changed_files: Path | None = None  # a folder whose files replace those of the case that have the same paths

    def source(self) -> str:
        changed = self.changed_files / self.path.name if self.changed_files else self.path
        return read_text(changed if changed.is_file() else self.path)

    @property
    def is_broken(self) -> bool:
        return self.name == "broken"

    @property
    def is_essential(self) -> bool:
        """Return True if the whole case must be skipped when this script cannot run."""
        return self.name in ("broken", "fixed")


@dataclass(frozen=True)
class Case(CatalogFolder):
    """A failure that ddprepro can reproduce: a folder with a case.toml, a broken script and fixed scripts."""

    record: CaseRecord
    scripts: list[Script]

    @property
    def measures(self) -> list[ExpectWrongResult]:
        """Return the expectations that compare a number, which the script prints, with its healthy range."""
        return [expected for expected in self.record.expect if isinstance(expected, ExpectWrongResult)]

    @property
    def expected_rules(self) -> list[str]:
        """Return the rules of `check` that are expected to have a finding in the broken script."""
        return [expected.rule for expected in self.record.expect if isinstance(expected, ExpectFinding)]

    @property
    def runs_under_check(self) -> bool:
        return bool(self.expected_rules or self.record.steps)

    @property
    def recommended_fix(self) -> Script | None:
        """Return None if the case has no fix yet."""
        return next((script for script in self.scripts if script.name == self.record.recommended), None)

    @property
    def hang_calls(self) -> list[str]:
        """Return the functions in which the ranks are expected to hang. The list is empty for other failures."""
        return [call for expected in self.record.expect if isinstance(expected, ExpectHang) for call in expected.calls]

    def fix(self) -> str:
        return self.section("Fix") or (self.recommended_fix.does if self.recommended_fix else "")


def load_case(folder: Path, trusted: bool = False) -> Case:
    """Load and validate a case. If `trusted` is True, skip the slow parts of the validation."""
    path = folder / "case.toml"
    record = read_record(CaseRecord, path, trusted)
    stems = (name.removesuffix(".py") for name in os.listdir(folder) if name.endswith(".py"))
    optional = {*filter(_SCRIPT_NAME.fullmatch, stems), *record.scripts} - {"broken"}
    if (folder / "fixed").is_dir() or any(name.startswith("fixed") for name in optional):
        optional.add("fixed")
    names = ["broken", *sorted(optional, key=lambda name: (name.startswith("control"), name))]
    if record.recommended not in (*names, "fixed") or not record.recommended.startswith("fixed"):
        raise UsageError(f"{path}: a case's 'recommended' must name one of its fixes, not '{record.recommended}'")
    if invalid := [name for name in names if not _SCRIPT_NAME.fullmatch(name)]:
        raise UsageError(f"{path}: name a script broken, fixed, fixed_<how> or control_<what>, not '{invalid[0]}'")
    return Case(folder, record, [_load_script(folder, record, name) for name in names])


def _load_script(folder: Path, record: CaseRecord, name: str) -> Script:
    options = record.scripts.get(name) or ScriptOptions()
    is_folder = name != "broken" and (folder / name).is_dir() and not (folder / f"{name}.py").is_file()
    path = folder / (options.file or f"{name}.py")
    if is_folder and not options.file:
        path = _load_script(folder, record, "broken").path
    if path.parent != folder:
        raise UsageError(f"{folder / 'case.toml'}: scripts.{name}.file must name a file in the case's own folder")
    if not path.is_file():
        raise UsageError(f"the case {folder.name} lacks its script {path}; create that file")
    overrides = options.requires.model_dump(exclude_unset=True)
    return Script(
        name=name,
        path=path,
        does=options.does,
        launcher=options.launcher or record.launcher,
        cells=options.cells or record.cells,
        shm_size=options.shm_size or record.shm_size,
        ranks=options.ranks or record.ranks,
        args=record.args if options.args is None else options.args,
        env=record.env if options.env is None else options.env,
        changed_files=folder / name if is_folder else None,
        requires=record.requires.model_copy(update=overrides),
    )
