"""Loading a case from its folder. A case is a failure that has a broken script and at least one fixed script."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from ddprepro.catalog.case_files import CatalogFolder, read_record, read_text
from ddprepro.catalog.case_toml_schema import (
    CaseRecord,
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

    def source(self) -> str:
        return read_text(self.path)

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
    def recommended_fix(self) -> Script:
        return next(script for script in self.scripts if script.name == self.record.recommended)

    @property
    def hang_calls(self) -> list[str]:
        """Return the functions in which the ranks are expected to hang. The list is empty for other failures."""
        return [call for expected in self.record.expect if isinstance(expected, ExpectHang) for call in expected.calls]

    def fix(self) -> str:
        return self.section("Fix") or self.recommended_fix.does


def load_case(folder: Path, trusted: bool = False) -> Case:
    """Load and validate a case. If `trusted` is True, skip the slow parts of the validation."""
    path = folder / "case.toml"
    record = read_record(CaseRecord, path, trusted)
    stems = (name.removesuffix(".py") for name in os.listdir(folder) if name.endswith(".py"))
    optional = {*filter(_SCRIPT_NAME.fullmatch, stems), *record.scripts} - {"broken", "fixed"}
    names = ["broken", "fixed", *sorted(optional, key=lambda name: (name.startswith("control"), name))]
    if record.recommended not in names or not record.recommended.startswith("fixed"):
        raise UsageError(f"{path}: a case's 'recommended' must name one of its fixes, not '{record.recommended}'")
    if invalid := [name for name in names if not _SCRIPT_NAME.fullmatch(name)]:
        raise UsageError(f"{path}: name a script broken, fixed, fixed_<how> or control_<what>, not '{invalid[0]}'")
    return Case(folder, record, [_load_script(folder, record, name) for name in names])


def _load_script(folder: Path, record: CaseRecord, name: str) -> Script:
    options = record.scripts.get(name) or ScriptOptions()
    path = folder / (options.file or f"{name}.py")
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
        ranks=options.ranks,
        requires=record.requires.model_copy(update=overrides),
    )
