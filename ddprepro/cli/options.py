"""The command-line options that several commands share, with their help texts and shell completion."""

from enum import Enum
from pathlib import Path
from typing import Annotated, Any

from typer import Option


class Device(str, Enum):
    """The values of --device."""

    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


def folder_option(*names: str, help: str) -> Any:
    """Return an option that takes a folder. typer's own path check is off, because its error takes several lines."""
    return Option(*names, metavar="DIR", readable=False, help=help)


def complete_case(incomplete: str) -> list[str]:
    from ddprepro.catalog.selection import all_cases

    return [case.id for case in all_cases() if case.id.startswith(incomplete)]


def complete_rule(incomplete: str) -> list[str]:
    from ddprepro.check.rules import all_rules

    return [rule.id for rule in all_rules() if rule.id.startswith(incomplete)]


def complete_item_or_rule(incomplete: str) -> list[str]:
    from ddprepro.catalog.selection import all_catalog_items

    return [item.id for item in all_catalog_items() if item.id.startswith(incomplete)] + complete_rule(incomplete)


Gpus = Annotated[
    int, Option(metavar="N", help="Start N ranks. With fewer GPUs they share; with none they use the CPU.")
]
DeviceChoice = Annotated[Device, Option(help="The device that the ranks run on.")]
Strict = Annotated[
    bool, Option("--strict", help="Fail if there are fewer GPUs than --gpus, or a case lacks a GPU, module or file.")
]
Timeout = Annotated[
    float | None, Option(metavar="S", help="Stop each script after S seconds. [default: 150, plus 15 for each rank]")
]
Jobs = Annotated[
    int | None, Option(metavar="N", help="Run N scripts at once. [default: as many as cores, memory and GPUs allow]")
]
Cold = Annotated[
    bool, Option("--cold", help="Start each script as a new process. By default it is forked with torch imported.")
]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Show each script's command, and its stderr if it fails.")]
Torch = Annotated[
    str | None,
    Option(
        metavar="VERSION",
        help="Install this torch in a cached environment, and use it: 2.11.0, 2.11, latest, or affected "
        "(for each case, a version on which it fails).",
    ),
]
Packages = Annotated[
    list[str] | None, Option("--with", metavar="PACKAGE", help="Install this package along with --torch. Repeatable.")
]
DropEnvs = Annotated[bool, Option("--drop-envs", help="Remove each environment that this command builds, after use.")]
Python = Annotated[str | None, Option(metavar="PATH", help="Use this Python interpreter and its torch.")]
Json = Annotated[str | None, Option(metavar="FILE", help="Write a JSON report. Use - for standard output.")]
Junit = Annotated[str | None, Option(metavar="FILE", help="Write a JUnit XML report.")]
Markdown = Annotated[str | None, Option(metavar="FILE", help="Write a Markdown report.")]
Html = Annotated[str | None, Option(metavar="FILE", help="Write an HTML report: one file that opens in a browser.")]
LogDir = Annotated[Path | None, folder_option(help="Keep the output of every script in this folder.")]
Tags = Annotated[list[str] | None, Option(metavar="T", help="Select the cases with this tag. Repeat to select more.")]
Exclude = Annotated[list[str] | None, Option(metavar="CASE", help="Leave out this case.", autocompletion=complete_case)]
CasesDir = Annotated[Path | None, folder_option(help="Use the cases in this folder instead of the built-in catalog.")]
ExtraCasesDir = Annotated[
    Path | None, folder_option(help="Add the cases and known errors in this folder to the catalog.")
]
CiShard = Annotated[str | None, Option(metavar="I/N", help="Split the cases into N CI shards; run shard I (from 1).")]
Nnodes = Annotated[int, Option(metavar="N", help="The number of nodes that run this command. --gpus is per node.")]
NodeRank = Annotated[int | None, Option(metavar="K", help="The number of this node, starting from 0.")]
RdzvEndpoint = Annotated[str | None, Option(metavar="HOST:PORT", help="The address of node 0, and a free port on it.")]
RdzvTimeout = Annotated[float, Option(metavar="S", help="Wait up to S seconds for the other nodes to connect.")]
