"""Loading a known error: a failure that ddprepro can recognise in a log, but has no scripts to reproduce."""

from dataclasses import dataclass
from pathlib import Path

from ddprepro.catalog.case_files import CatalogFolder, read_record
from ddprepro.catalog.case_toml_schema import KnownErrorRecord
from ddprepro.catalog.signature import JobLauncher


@dataclass(frozen=True)
class KnownError(CatalogFolder):
    """A folder under known/ that has a case.toml with a signature, and a page, but no scripts."""

    record: KnownErrorRecord

    def fix(self) -> str:
        return self.section("Fix")

    def advice(self, launcher: JobLauncher | None = None) -> str:
        """Return the text to show when a log contains this error but not its root cause."""
        signature = self.record.signature
        return " ".join(f"{signature.tell_apart} {signature.fix_for(launcher)}".split()) or self.record.title


def load_known_error(folder: Path, trusted: bool = False) -> KnownError:
    """Load and validate a known error. If `trusted` is True, skip the slow parts of the validation."""
    return KnownError(folder, read_record(KnownErrorRecord, folder / "case.toml", trusted))
