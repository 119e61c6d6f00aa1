"""Reads and validates a JSON report of `run` or `matrix`."""

import json
import re
from pathlib import Path

from pydantic import ValidationError

from ddprepro.errors import UsageError
from ddprepro.files import read_limited
from ddprepro.report_files import MAX_REPORT_MEGABYTES
from ddprepro.reproduce.results.model import AnyReport, MatrixReport, RunReport
from ddprepro.text import one_line

_MAX_NESTING_LEVELS = 50  # a real report has 9; one with hundreds could be read, but not written again


def _is_too_deep(data: object) -> bool:
    level = [data]
    for _ in range(_MAX_NESTING_LEVELS):
        containers = [item for item in level if isinstance(item, dict | list)]
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    return bool(level)


def _fill_fixed_upstream_in(report: AnyReport) -> None:
    """Set `fixed_upstream_in` in a report of an older release, which has that version only in the text of `reason`."""
    for case in (case for run in report.runs for case in run.cases):
        match = re.match(r"fixed upstream in ([\d.]+)", case.reason)
        if match and "fixed_upstream_in" not in case.model_fields_set:
            case.fixed_upstream_in = match[1]


def read_report(path: str) -> AnyReport:
    too_deep = UsageError(f"{path} is not a ddprepro report: it has over {_MAX_NESTING_LEVELS} levels of nesting")
    try:
        data = json.loads(read_limited(Path(path), MAX_REPORT_MEGABYTES))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise UsageError(f"{path} is not JSON: {error}") from None
    except RecursionError:
        raise too_deep from None
    if _is_too_deep(data):
        raise too_deep
    if not isinstance(data, dict) or "schema" not in data:
        raise UsageError(f"{path} is not a ddprepro report")
    if data["schema"] != 1:
        raise UsageError(f"{path} has schema {one_line(repr(data['schema']), 40)}, and this ddprepro reads schema 1")
    if "before" in data and "after" in data:
        raise UsageError(f"{path} is a report of bisect, not of a run or a matrix")
    try:
        report = MatrixReport.model_validate(data) if "runs" in data else RunReport.model_validate(data)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        raise UsageError(f"{path} is not a report of a run or a matrix ({key}: {problem['msg']})") from None
    _fill_fixed_upstream_in(report)
    return report
