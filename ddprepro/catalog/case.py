"""Loading one case folder."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tomli
from pydantic import ValidationError

from ddprepro.catalog.record import ExpectWrongResult, Launcher, Record, Requirements, ScriptOptions
from ddprepro.errors import UsageError, suggestion

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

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
        return self.path.read_text(encoding="utf-8-sig", errors="replace")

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

    def page(self) -> str:
        try:
            return (self.folder / "README.md").read_text(encoding="utf-8-sig", errors="replace")
        except OSError:  # a user's case need not have one
            return f"# {self.record.title}\n"


def load_case(folder: Path, trusted: bool = False) -> Case:
    """A `trusted` record's patterns are not compiled here, which for a whole catalog would slow every command."""
    record = _read_record(folder / "case.toml", trusted)
    on_disk = {path.stem for path in folder.glob("*.py") if _SCRIPT_NAME.fullmatch(path.stem)}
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
    return Script(
        name=name,
        path=path,
        does=options.does,
        launcher=options.launcher or record.launcher,
        cells=options.cells or record.cells,
        shm_size=options.shm_size or record.shm_size,
        ranks=options.ranks,
        requires=record.requires.model_copy(update=options.requires.model_dump(exclude_unset=True)),
    )


def _read_record(path: Path, trusted: bool) -> Record:
    try:
        return Record.model_validate(tomli.loads(path.read_text(encoding="utf-8-sig")), context={"trusted": trusted})
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (tomli.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
    except ValidationError as error:
        # A misspelt key also shows as a missing one; the misspelling is the cause.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise UsageError(f"{path}: {_explain(first)}") from None


def _explain(problem: "ErrorDetails") -> str:
    location = problem["loc"]
    shown = location[:2] + location[3:] if location[:1] == ("expect",) else location  # drops pydantic's union tag
    key = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in shown).lstrip(".")
    if problem["type"] == "extra_forbidden":
        return f"unknown key '{key}'{suggestion(str(location[-1]), _keys_beside(location))}"
    if problem["type"] == "missing":
        return f"the key '{key}' is missing"
    if problem["type"] == "union_tag_not_found":
        near = [name for name in problem["input"] if suggestion(name, ["kind"])]
        return f"unknown key '{key}.{near[0]}'; did you mean 'kind'?" if near else f"the key '{key}.kind' is missing"
    return f"'{key}': {problem['msg'].removeprefix('Value error, ')}"


def _keys_beside(location: tuple[int | str, ...]) -> list[str]:
    schema = Record.model_json_schema()

    def resolved(node: dict[str, Any]) -> dict[str, Any]:
        node = node.get("anyOf", [node])[0]
        return dict(schema["$defs"][node["$ref"].rpartition("/")[2]]) if "$ref" in node else node

    node = schema
    for part in location[:-1]:
        if "discriminator" in node:
            node = {"$ref": node["discriminator"]["mapping"][part]}
        else:
            node = node.get("items") or node.get("properties", {}).get(part) or node["additionalProperties"]
        node = resolved(node)
    return list(node["properties"])
