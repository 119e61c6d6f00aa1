"""Reading a case.toml, and saying what is wrong with one."""

import io
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import tomli
from pydantic import ValidationError

from ddprepro.catalog.record import Table
from ddprepro.errors import UsageError, suggestion
from ddprepro.files import read_limited

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

T = TypeVar("T", bound=Table)
MAX_CASE_FILE_MEGABYTES = 16


def read_case_file(path: Path) -> str:
    """Return the text of a case's script or page."""
    data = io.BytesIO(read_limited(path, MAX_CASE_FILE_MEGABYTES))
    return io.TextIOWrapper(data, "utf-8-sig", errors="replace").read()


def read_record(kind: type[T], path: Path, trusted: bool) -> T:
    """A `trusted` record's patterns, ranges and phrases are not checked here, which would slow every command."""
    try:
        text = read_limited(path, MAX_CASE_FILE_MEGABYTES).decode("utf-8-sig")
        return kind.model_validate(tomli.loads(text), context={"trusted": trusted})
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (tomli.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
    except ValidationError as error:
        # A misspelt key also shows as a missing one; the misspelling is the cause.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise UsageError(f"{path}: {_explain(kind, first)}") from None


def _explain(kind: type[Table], problem: "ErrorDetails") -> str:
    location = problem["loc"]
    shown = location[:2] + location[3:] if location[:1] == ("expect",) else location  # drops pydantic's union tag
    key = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in shown).lstrip(".")
    if problem["type"] == "extra_forbidden":
        return f"unknown key '{key}'{suggestion(str(location[-1]), _keys_beside(kind, location))}"
    if problem["type"] == "missing":
        return f"the key '{key}' is missing"
    if problem["type"] == "union_tag_not_found":
        near = [name for name in problem["input"] if suggestion(name, ["kind"])]
        return f"unknown key '{key}.{near[0]}'; did you mean 'kind'?" if near else f"the key '{key}.kind' is missing"
    return f"'{key}': {problem['msg'].removeprefix('Value error, ')}"


def _keys_beside(kind: type[Table], location: tuple[int | str, ...]) -> list[str]:
    schema = kind.model_json_schema()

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
