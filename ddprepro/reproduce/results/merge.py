"""Merges the JSON reports of CI shards into one report."""

import re
from itertools import islice

from ddprepro.errors import UsageError
from ddprepro.reproduce.results.model import AFFECTED, AnyReport, RunReport
from ddprepro.reproduce.results.report_reader import read_report


def merge_files(paths: list[str]) -> AnyReport:
    """Read and merge the reports of all CI shards of a run. A single report with no CI shard is returned as it is."""
    reports = [read_report(path) for path in paths]
    merged = reports[0]
    if len(reports) > 1 or merged.shard:
        merged = _merge_shards(_validate_and_sort(paths, reports))
        merged.shard = None
        merged.command = re.sub(r" --shard[ =]\S+", "", merged.command)
    if not (merged.failed or merged.interrupted or any(run.cases for run in merged.runs)):
        raise UsageError(f"nothing to merge: no cases were run in the reports {', '.join(paths[:20])}")
    return merged


def _merge_shards(reports: list[AnyReport]) -> AnyReport:
    first = reports[0]
    assert first.shard
    if isinstance(first, RunReport):
        return _merge_runs([run for report in reports for run in report.runs], first.shard.cases)
    runs_by_version: dict[str | None, list[RunReport]] = {}
    for run in (run for report in reports for run in report.runs):
        runs_by_version.setdefault(run.requested_torch, []).append(run)
    runs = [_merge_runs(parts, first.shard.cases) for parts in runs_by_version.values()]
    if missing := [version for version in first.shard.versions if version not in runs_by_version]:
        raise UsageError(f"the CI shards hold no cases for torch {', '.join(missing[:20])}")
    return first.model_copy(update={"runs": runs})


def _validate_and_sort(paths: list[str], reports: list[AnyReport]) -> list[AnyReport]:
    """Check that the reports are exactly the CI shards of one run, and return them in order."""
    by_index: dict[int, tuple[str, AnyReport]] = {}
    first = reports[0].shard
    for path, report in zip(paths, reports, strict=True):
        shard = report.shard
        if not shard or not first:
            raise UsageError(f"{path} is not a CI shard: it was written without --shard")
        same_selection = (shard.count, shard.cases, shard.versions) == (first.count, first.cases, first.versions)
        if not same_selection or type(report) is not type(reports[0]):
            raise UsageError(f"{paths[0]} and {path} are CI shards of different runs")
        if shard.index > shard.count:
            raise UsageError(f"{path} is invalid: it claims to be CI shard {shard.index} of {shard.count}")
        label = f"{shard.index}/{shard.count}"
        if shard.index in by_index:
            raise UsageError(f"CI shard {label} is given twice: {by_index[shard.index][0]} and {path}")
        if report.interrupted:
            raise UsageError(f"{path} was interrupted; run CI shard {label} again")
        by_index[shard.index] = path, report
    count = first.count if first else 0
    if missing := list(islice((f"{index}/{count}" for index in range(1, count + 1) if index not in by_index), 20)):
        more = count - len(by_index) - len(missing)
        raise UsageError(f"no report for CI shard {', '.join(missing)}" + (f" and {more} more" if more else ""))
    return [by_index[index][1] for index in sorted(by_index)]


def _merge_runs(parts: list[RunReport], selection: list[str]) -> RunReport:
    """Merge the parts of one run. `selection` lists the ids of the cases that they must hold together."""
    built = [part for part in parts if part.environment.python] or parts

    def environment_key(part: RunReport) -> tuple[object, ...]:
        environment = part.environment
        if part.requested_torch == AFFECTED:  # each CI shard uses the torch versions that its cases need
            return AFFECTED, environment.world_size
        return environment.torch, environment.device, environment.backend, environment.world_size

    if len(distinct := {environment_key(part): part.environment for part in built}) > 1:
        described = " versus ".join(environment.describe() for environment in distinct.values())
        raise UsageError(f"the CI shards ran in different environments: {described}")
    cases = [case for part in parts for case in part.cases]
    error = next((part.error for part in parts if part.error), None)
    ids = [case.id for case in cases]
    if len(set(ids)) < len(ids) or (not error and ids != selection):
        raise UsageError("the CI shards do not hold each case exactly once; run them all with the same options")
    environments = {(env.torch, env.python): env for part in parts for env in part.environments}
    return built[0].model_copy(update={"cases": cases, "error": error, "environments": list(environments.values())})
