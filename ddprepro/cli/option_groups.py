"""Groups of options that run, run-all, matrix and merge share. A command takes a group as one dataclass."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ddprepro.cli import options


@dataclass(frozen=True)
class RunFlags:
    """The options that control how the scripts of cases are run."""

    cases_dir: options.CasesDir = None
    gpus: options.Gpus = 2
    device: options.DeviceChoice = options.Device.auto
    strict: options.Strict = False
    timeout: options.Timeout = None
    jobs: options.Jobs = None
    verbose: options.Verbose = False
    log_dir: options.LogDir = None
    shard: options.CiShard = None
    packages: options.Packages = None


@dataclass(frozen=True)
class TargetFlags:
    """The options that select the interpreter, the kind of start and the nodes. `matrix` does not have them."""

    cold: options.Cold = False
    torch: options.Torch = None
    python: options.Python = None
    nnodes: options.Nnodes = 1
    node_rank: options.NodeRank = None
    rdzv_endpoint: options.RdzvEndpoint = None
    rdzv_timeout: options.RdzvTimeout = 300


@dataclass(frozen=True)
class ReportFlags:
    """The options that name report files. Each field is a format."""

    json: options.Json = None
    junit: options.Junit = None
    markdown: options.Markdown = None
    html: options.Html = None


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Replace each option group in a command's signature with its fields, because typer needs a flat signature."""
    flat: list[inspect.Parameter] = []
    groups: dict[str, Any] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if parameter.annotation in (RunFlags, TargetFlags, ReportFlags):
            groups[name] = parameter.annotation
            flat += inspect.signature(groups[name]).parameters.values()
        else:
            flat.append(parameter)

    @functools.wraps(command)
    def flattened(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
        command(**values)

    vars(flattened)["__signature__"] = inspect.Signature([option.replace(kind=option.KEYWORD_ONLY) for option in flat])
    flattened.__annotations__ = {option.name: option.annotation for option in flat}
    return flattened
