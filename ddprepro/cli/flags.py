"""The groups of options that run, run-all, matrix and merge share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ddprepro.cli import options as o


@dataclass(frozen=True)
class HowToRun:
    cases_dir: o.CasesDir = None
    gpus: o.Gpus = 2
    device: o.DeviceChoice = o.Device.auto
    strict: o.Strict = False
    timeout: o.Timeout = None
    jobs: o.Jobs = None
    verbose: o.Verbose = False
    log_dir: o.LogDir = None
    shard: o.Shard = None
    packages: o.With = None


@dataclass(frozen=True)
class WhereToRun:
    cold: o.Cold = False
    torch: o.Torch = None
    python: o.Python = None
    nnodes: o.Nnodes = 1
    node_rank: o.NodeRank = None
    rdzv_endpoint: o.RdzvEndpoint = None
    rdzv_timeout: o.RdzvTimeout = 300


@dataclass(frozen=True)
class Reports:
    """A field for each key of FORMATS."""

    json: o.Json = None
    junit: o.Junit = None
    markdown: o.Markdown = None


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """typer reads a flat signature. This shows it each group's fields in place of the group."""
    flat: list[inspect.Parameter] = []
    groups: dict[str, Any] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if parameter.annotation in (HowToRun, WhereToRun, Reports):
            groups[name] = parameter.annotation
            flat += inspect.signature(groups[name]).parameters.values()
        else:
            flat.append(parameter)

    @functools.wraps(command)
    def flattened(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in dataclasses.fields(group)})
        command(**given)

    vars(flattened)["__signature__"] = inspect.Signature([one.replace(kind=one.KEYWORD_ONLY) for one in flat])
    flattened.__annotations__ = {one.name: one.annotation for one in flat}
    return flattened
