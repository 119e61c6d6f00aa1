"""Renders a run report as JSON, which `merge` can read again."""

from dataclasses import asdict

from ddprepro import files
from ddprepro.reproduce.results.changes import comparisons
from ddprepro.reproduce.results.model import AnyReport, MatrixReport


def render(report: AnyReport) -> str:
    data = report.model_dump(mode="json", by_alias=True)
    if isinstance(report, MatrixReport):
        data["comparisons"] = list(map(asdict, comparisons(report)))
    return files.as_json(data)
