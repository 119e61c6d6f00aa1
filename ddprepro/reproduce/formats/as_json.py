"""JSON reports, which `merge` can read again."""

from ddprepro import files
from ddprepro.reproduce.results.model import AnyReport


def render(report: AnyReport) -> str:
    return files.as_json(report.model_dump(mode="json", by_alias=True))
