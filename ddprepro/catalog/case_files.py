"""Reading the files of a case or known error (case.toml, README.md and scripts), and reporting mistakes in them."""

import io
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import tomli
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from ddprepro.catalog.case_toml_schema import CommonRecord
from ddprepro.errors import UsageError, did_you_mean
from ddprepro.files import read_limited

Model = TypeVar("Model", bound=BaseModel)
MAX_CASE_FILE_MEGABYTES = 16


def read_text(path: Path) -> str:
    """Return the text of a file, with "\\n" as its line end. Raise UsageError if the file is not valid UTF-8."""
    try:
        return io.TextIOWrapper(io.BytesIO(read_limited(path, MAX_CASE_FILE_MEGABYTES)), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path} is not UTF-8 text (see line {line}); save it as UTF-8") from None


@dataclass(frozen=True)
class CatalogFolder:
    """The parts that a case and a known error share: a folder with a case.toml and a page."""

    folder: Path
    record: CommonRecord

    @property
    def id(self) -> str:
        return self.folder.name

    def page(self) -> str:
        """Return the folder's README.md, or only a title if there is none. A user's case does not need a page."""
        try:
            return read_text(self.folder / "README.md")
        except OSError:
            return f"# {self.record.title}\n"

    def section(self, heading: str) -> str:
        """Return the page's text under a heading. Links to other pages become plain text, for use in a terminal."""
        section = re.search(rf"^## {heading}\s*\n(.*?)(?=^## |\Z)", self.page(), re.MULTILINE | re.DOTALL)
        return re.sub(r"\[([^\]]+)\]\(\.\./[^)]+\)", r"\1", section[1].strip()) if section else ""


def read_record(model: type[Model], path: Path, trusted: bool) -> Model:
    """Parse and validate a case.toml. Raise UsageError for the first mistake in it.

    If `trusted` is True, its regular expressions, version ranges and phrases are not validated. To validate those of
    the built-in catalog would slow down every command.
    """
    try:
        return model.model_validate(tomli.loads(read_text(path)), context={"trusted": trusted})
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (tomli.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
    except ValidationError as error:
        # pydantic reports a misspelt key as both unknown and missing. The unknown key is the better hint.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise UsageError(f"{path}: {_describe_problem(model, first)}") from None


def _describe_problem(model: type[BaseModel], problem: ErrorDetails) -> str:
    location = problem["loc"]
    shown = location[:2] + location[3:] if location[:1] == ("expect",) else location  # drops pydantic's union tag
    key = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in shown).lstrip(".")
    if problem["type"] == "extra_forbidden":
        return f"unknown key '{key}'{did_you_mean(str(location[-1]), _allowed_keys(model, location))}"
    if problem["type"] == "missing":
        return f"the key '{key}' is missing"
    if problem["type"] == "union_tag_not_found":
        typos = [name for name in problem["input"] if did_you_mean(name, ["kind"])]
        return f"unknown key '{key}.{typos[0]}'; did you mean 'kind'?" if typos else f"the key '{key}.kind' is missing"
    return f"'{key}': {problem['msg'].removeprefix('Value error, ')}"


def _allowed_keys(model: type[BaseModel], location: tuple[int | str, ...]) -> list[str]:
    """Return the keys that the schema allows in the TOML table that contains `location`."""
    schema = model.model_json_schema()
    node: dict[str, Any] = schema
    for part in location[:-1]:
        if "discriminator" in node:
            node = {"$ref": node["discriminator"]["mapping"][part]}
        else:
            node = node.get("items") or node.get("properties", {}).get(part) or node["additionalProperties"]
        node = node.get("anyOf", [node])[0]
        if "$ref" in node:
            node = schema["$defs"][node["$ref"].rpartition("/")[2]]
    return list(node["properties"])
