"""Opening a stored JSON report."""

import json
import re
from pathlib import Path

from pydantic import ValidationError

from ddprepro.errors import UsageError
from ddprepro.files import read_limited
from ddprepro.report_files import MAX_REPORT_MEGABYTES
from ddprepro.reproduce.results.model import AnyReport, MatrixReport, RunReport
from ddprepro.text import one_line

_DEEPEST = 50  # a report has 9 levels; one with hundreds could be read, but not written again


def _is_too_deep(data: object) -> bool:
    level = [data]
    for _ in range(_DEEPEST):
        containers = [
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        ]
        level = [item for container in containers for item in container]
    return bool(level)


def _migrate(report: AnyReport) -> None:
    """A report with no `fixed_upstream_in` has that release only in its reason."""
    for case in (case for run in report.runs for case in run.cases):
        said = re.match(r"fixed upstream in ([\d.]+)", case.reason)
        if said and "fixed_upstream_in" not in case.model_fields_set:
            case.fixed_upstream_in = said[1]


def read_report(path: str) -> AnyReport:
    too_deep = UsageError(f"{path} is not a ddprepro report: it is nested more than {_DEEPEST} levels deep")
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
        where = ".".join(map(str, problem["loc"]))
        raise UsageError(f"{path} is not a report of a run or a matrix ({where}: {problem['msg']})") from None
    _migrate(report)
    return report
