"""A failure that can be recognised but not run: a record, a page and a signature."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import Field

from ddprepro.catalog.page import read_page, section
from ddprepro.catalog.reading import read_record
from ddprepro.catalog.record import Role, Source, Table
from ddprepro.catalog.signature import Signature


class KnownErrorRecord(Table):
    """docs/extending.md describes it for users."""

    format: Literal[1] = 1
    title: str = Field(min_length=1)
    tags: list[str] = Field(default_factory=list)
    sources: list[Source] = Field(default_factory=list)
    kind: Literal["cause", "after_effect", "wrapper", "timeout"] = "cause"
    precedence: int = 0
    certain_in: Role | None = None
    signature: Signature


@dataclass(frozen=True)
class KnownError:
    folder: Path
    record: KnownErrorRecord

    @property
    def id(self) -> str:
        return self.folder.name

    def page(self) -> str:
        return read_page(self.folder, self.record.title)

    def fix(self) -> str:
        return section(self.page(), "Fix")

    def advice(self) -> str:
        """What to say when nothing else was seen."""
        return " ".join(self.record.signature.tell_apart.split()) or self.record.title


def load_entry(folder: Path, trusted: bool = False) -> KnownError:
    return KnownError(folder, read_record(KnownErrorRecord, folder / "case.toml", trusted))
