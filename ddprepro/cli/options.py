"""Options that several commands share."""

from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer


class Device(str, Enum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


def folder_option(*names: str, help: str) -> Any:
    """typer's own check of a path is turned off, because its error takes several lines."""
    return typer.Option(*names, metavar="DIR", readable=False, help=help)


def complete_case(incomplete: str) -> list[str]:
    from ddprepro.catalog.selection import all_cases

    return [case.id for case in all_cases() if case.id.startswith(incomplete)]


def complete_rule(incomplete: str) -> list[str]:
    from ddprepro.check.rules import all_rules

    return [rule.id for rule in all_rules() if rule.id.startswith(incomplete)]


def complete_page(incomplete: str) -> list[str]:
    from ddprepro.catalog.selection import all_catalog_items

    return [known.id for known in all_catalog_items() if known.id.startswith(incomplete)] + complete_rule(incomplete)


Gpus = Annotated[int, typer.Option(metavar="N", help="Ranks to start: a GPU each, else shared GPUs, else the CPU.")]
DeviceChoice = Annotated[Device, typer.Option(help="Where the ranks run.")]
Strict = Annotated[
    bool, typer.Option("--strict", help="Fail on fewer GPUs than asked for, or a skip for want of a GPU or module.")
]
Timeout = Annotated[
    float | None, typer.Option(metavar="S", help="Seconds for each script. [default: 150, plus 15 for each rank]")
]
Jobs = Annotated[
    int | None, typer.Option(metavar="N", help="Scripts to run at once. [default: what cores, memory and GPUs allow]")
]
Cold = Annotated[
    bool,
    typer.Option("--cold", help="Start every script with the command that a user would type, not in a quick fork."),
]
Verbose = Annotated[
    bool, typer.Option("--verbose", "-v", help="Show every script's command, and a failing script's stderr.")
]
Torch = Annotated[
    str | None,
    typer.Option(
        metavar="VERSION",
        help="Build or reuse an environment: 2.11.0, 2.11, latest, or affected (one with each case's failure).",
    ),
]
With = Annotated[
    list[str] | None,
    typer.Option(
        "--with", metavar="PACKAGE", help="Add a package to each environment that --torch builds; repeatable."
    ),
]
DropEnvs = Annotated[bool, typer.Option("--drop-envs", help="Remove each environment that this run builds, after use.")]
Python = Annotated[str | None, typer.Option(metavar="PATH", help="Test the torch of this interpreter.")]
Json = Annotated[str | None, typer.Option(metavar="FILE", help="Write JSON; - is standard output.")]
Junit = Annotated[str | None, typer.Option(metavar="FILE", help="Write JUnit XML.")]
Markdown = Annotated[str | None, typer.Option(metavar="FILE", help="Write Markdown.")]
LogDir = Annotated[Path | None, folder_option(help="Keep every script's output under this folder.")]
Tags = Annotated[
    list[str] | None, typer.Option(metavar="T", help="Only cases with this tag; repeat for any of several.")
]
Exclude = Annotated[
    list[str] | None, typer.Option(metavar="CASE", help="Leave this case out.", autocompletion=complete_case)
]
CasesDir = Annotated[Path | None, folder_option(help="Use this folder's cases instead of the catalog.")]
MoreCases = Annotated[
    Path | None, folder_option(help="Match this folder's cases and entries as well as the catalog's.")
]
Shard = Annotated[str | None, typer.Option(metavar="I/N", help="Run part I of N, counted from 1.")]
Nnodes = Annotated[int, typer.Option(metavar="N", help="Hosts that run this same command; --gpus is for each.")]
NodeRank = Annotated[int | None, typer.Option(metavar="K", help="This host's number, counted from 0.")]
RdzvEndpoint = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Node 0's address, and a free port on it.")]
RdzvTimeout = Annotated[float, typer.Option(metavar="S", help="Seconds to wait for the other nodes to come.")]
