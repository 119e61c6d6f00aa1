"""Loading one case folder."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from ddprepro.catalog.page import read_page, section
from ddprepro.catalog.reading import read_case_file, read_record
from ddprepro.catalog.record import ExpectHang, ExpectWrongResult, Launcher, Record, Requirements, ScriptOptions
from ddprepro.errors import UsageError

_SCRIPT_NAME = re.compile(r"broken|fixed|(fixed|control)_\w+")


@dataclass(frozen=True)
class Script:
    """One thing to run, with the case's defaults filled in."""

    name: str
    path: Path
    does: str
    launcher: Launcher
    cells: list[str] | None
    shm_size: str | None
    requires: Requirements
    ranks: int | None = None

    def source(self) -> str:
        return read_case_file(self.path)

    @property
    def is_broken(self) -> bool:
        return self.name == "broken"

    @property
    def is_essential(self) -> bool:
        return self.name in ("broken", "fixed")


@dataclass(frozen=True)
class Case:
    folder: Path
    record: Record
    scripts: list[Script]

    @property
    def id(self) -> str:
        return self.folder.name

    @property
    def measures(self) -> list[ExpectWrongResult]:
        return [expected for expected in self.record.expect if isinstance(expected, ExpectWrongResult)]

    @property
    def recommended_fix(self) -> Script:
        return next(script for script in self.scripts if script.name == self.record.recommended)

    @property
    def hang_calls(self) -> list[str]:
        return [call for expected in self.record.expect if isinstance(expected, ExpectHang) for call in expected.calls]

    def page(self) -> str:
        return read_page(self.folder, self.record.title)

    def fix(self) -> str:
        return section(self.page(), "Fix") or self.recommended_fix.does


def load_case(folder: Path, trusted: bool = False) -> Case:
    record = read_record(Record, folder / "case.toml", trusted)
    stems = (name.removesuffix(".py") for name in os.listdir(folder) if name.endswith(".py"))
    on_disk = set(filter(_SCRIPT_NAME.fullmatch, stems))
    others = (on_disk | set(record.scripts)) - {"broken", "fixed"}
    names = ["broken", "fixed", *sorted(others, key=lambda name: (name.startswith("control"), name))]
    if record.recommended not in names or not record.recommended.startswith("fixed"):
        raise UsageError(
            f"{folder / 'case.toml'}: 'recommended' must name one of its fixes, not '{record.recommended}'"
        )
    return Case(folder, record, [_script(folder, record, name) for name in names])


def _script(folder: Path, record: Record, name: str) -> Script:
    if not _SCRIPT_NAME.fullmatch(name):
        raise UsageError(
            f"{folder / 'case.toml'}: a script is called broken, fixed, fixed_<how> or control_<what>, not '{name}'"
        )
    options = record.scripts.get(name) or ScriptOptions()
    path = folder / (options.file or f"{name}.py")
    if path.parent != folder:
        raise UsageError(f"{folder / 'case.toml'}: scripts.{name}.file must name a file in the case's own folder")
    if not path.is_file():
        raise UsageError(f"the case {folder.name} lacks its script {path}")
    own = options.requires
    return Script(
        name=name,
        path=path,
        does=options.does,
        launcher=options.launcher or record.launcher,
        cells=options.cells or record.cells,
        shm_size=options.shm_size or record.shm_size,
        ranks=options.ranks,
        requires=record.requires.model_copy(update={key: getattr(own, key) for key in own.model_fields_set}),
    )
