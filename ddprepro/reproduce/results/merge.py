"""Joining the reports of shards."""

import re
from itertools import islice

from ddprepro.errors import UsageError
from ddprepro.reproduce.results.model import AFFECTED, AnyReport, Environment, MatrixReport, RunReport
from ddprepro.reproduce.results.reading import read_report


def merge_files(paths: list[str]) -> AnyReport:
    reports = [read_report(path) for path in paths]
    whole = reports[0] if len(reports) == 1 and not reports[0].shard else _joined(_in_shard_order(paths, reports))
    if not (whole.failed or whole.interrupted or any(run.cases for run in whole.runs)):
        raise UsageError(f"there are no cases in {', '.join(paths[:20])}")
    return whole


def _joined(shards: list[AnyReport]) -> AnyReport:
    versions: dict[str | None, list[RunReport]] = {}
    for run in (run for shard in shards for run in shard.runs):
        versions.setdefault(run.requested_torch if isinstance(shards[0], MatrixReport) else None, []).append(run)
    runs = [_join(parts, shards[0].shard.cases if shards[0].shard else []) for parts in versions.values()]
    if isinstance(shards[0], RunReport):
        return runs[0]
    if shards[0].shard and (absent := [version for version in shards[0].shard.versions if version not in versions]):
        raise UsageError(f"the shards hold no cases for torch {', '.join(absent[:20])}")
    return shards[0].model_copy(update={"runs": runs, "shard": None, "command": _unsharded(shards[0].command)})


def _unsharded(command: str) -> str:
    return re.sub(r" --shard[ =]\S+", "", command)


def _in_shard_order(paths: list[str], reports: list[AnyReport]) -> list[AnyReport]:
    seen: dict[int, tuple[str, AnyReport]] = {}
    first = reports[0].shard
    for path, report in zip(paths, reports, strict=True):
        shard = report.shard
        if not shard or not first:
            raise UsageError(f"{path} is not a shard: it was written without --shard")
        same_selection = (shard.count, shard.cases, shard.versions) == (first.count, first.cases, first.versions)
        if not same_selection or type(report) is not type(reports[0]):
            raise UsageError(f"{paths[0]} and {path} are shards of different runs")
        if shard.index > shard.count:
            raise UsageError(f"{path} claims to be shard {shard.index} of {shard.count}")
        if shard.index in seen:
            raise UsageError(f"shard {shard.index}/{shard.count} is given twice: {seen[shard.index][0]} and {path}")
        if report.interrupted:
            raise UsageError(f"{path} was interrupted; run shard {shard.index}/{shard.count} again")
        seen[shard.index] = path, report
    count = first.count if first else 0
    if missing := list(islice((f"{index}/{count}" for index in range(1, count + 1) if index not in seen), 20)):
        more = count - len(seen) - len(missing)
        raise UsageError(f"missing shard {', '.join(missing)}" + (f" and {more} more" if more else ""))
    return [seen[index][1] for index in sorted(seen)]


def _join(parts: list[RunReport], selection: list[str]) -> RunReport:
    built = [part for part in parts if part.environment.python] or parts

    def setting(part: RunReport) -> tuple[object, ...]:
        where = part.environment
        if part.requested_torch == AFFECTED:  # each shard has the torches that its own cases need
            return AFFECTED, where.world_size
        return where.torch, where.device, where.backend, where.world_size

    if len(settings := {setting(part): part.environment for part in built}) > 1:
        described = " against ".join(environment.describe() for environment in settings.values())
        raise UsageError(f"the shards ran in different settings: {described}")
    cases = [case for part in parts for case in part.cases]
    error = next((part.error for part in parts if part.error), None)
    ids = [case.id for case in cases]
    if len(set(ids)) < len(ids) or (not error and ids != selection):
        raise UsageError("the shards do not hold each case once: were they all run with the same options?")
    environments: dict[tuple[str, str], Environment] = {(e.torch, e.python): e for p in parts for e in p.environments}
    joined = {"cases": cases, "error": error, "environments": list(environments.values())}
    return built[0].model_copy(update=joined | {"shard": None, "command": _unsharded(built[0].command)})
