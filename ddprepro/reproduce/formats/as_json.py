"""Renders a run report as JSON, which `merge` can read again."""

from dataclasses import asdict

from ddprepro import files
from ddprepro.reproduce.results.model import AnyReport, MatrixReport
from ddprepro.reproduce.results.version_changes import compare_versions


def render(report: AnyReport) -> str:
    data = report.model_dump(mode="json", by_alias=True)
    if isinstance(report, MatrixReport):
        data["comparisons"] = list(map(asdict, compare_versions(report)))
    return files.as_json(data)
