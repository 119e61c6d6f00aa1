"""Collects case folders as pytest tests, and runs them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from ddprepro.catalog.case import Case, load_case
from ddprepro.catalog.selection import BUILT_IN_CATALOG, check_tags, is_known_error_folder
from ddprepro.errors import UsageError, system_errors_as_usage_errors
from ddprepro.reproduce.case_session import CaseSession
from ddprepro.reproduce.formats.result_text import case_text, placement_label
from ddprepro.reproduce.interpreters.extra_packages import parse_extras
from ddprepro.reproduce.options import RunOptions
from ddprepro.reproduce.progress_listener import Listener
from ddprepro.reproduce.results.model import Verdict
from ddprepro.reproduce.run_commands import select_torch
from ddprepro.text import printable

_SESSION = pytest.StashKey[CaseSession]()


class _NotePrinter(Listener):
    """Prints notes, such as the progress of building an environment, into the output that pytest captures."""

    def note(self, text: str) -> None:
        print(text)


class CaseItem(pytest.Item):
    """A pytest test that runs one case."""

    def __init__(self, *, case: Case, **node: Any) -> None:
        super().__init__(**node)
        self.case = case
        self.extra_keyword_matches.update(case.record.tags)
        self.add_marker("ddprepro")

    def runtest(self) -> None:
        with system_errors_as_usage_errors():
            result = self.config.stash[_SESSION].run(self.case)
        self.user_properties += [("verdict", result.verdict.value), ("torch", result.torch)]
        heading = f"{result.verdict.value}: {result.reason} ({placement_label(result, with_torch=True)})"
        text = printable(f"{heading}\n{case_text(result)}")
        if result.failed:
            for script in (script for script in result.scripts if script.stderr_tail):
                self.add_report_section("call", f"stderr of {script.name}", script.stderr_tail)
            pytest.fail(text, pytrace=False)
        if result.verdict is Verdict.SKIPPED:
            pytest.skip(printable(f"{result.id} {result.reason}"))
        if any(script.warm_disagreement for script in result.scripts):
            self.warn(pytest.PytestWarning(text))
        self.add_report_section("call", "ddprepro", text)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, UsageError):
            return f"ddprepro: {excinfo.value}"
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"case {self.name}"


class CaseFile(pytest.File):
    """The pytest collector for one case folder."""

    def collect(self) -> Iterator[CaseItem]:
        try:
            with system_errors_as_usage_errors():
                case = load_case(self.path.resolve().parent)
        except UsageError as error:
            raise self.CollectError(f"ddprepro: {error}") from None
        yield CaseItem.from_parent(self, name=case.id, case=case)


class CasePlugin:
    """The hooks that collect and select cases. They are registered only if the plugin is enabled."""

    def __init__(self, config: pytest.Config) -> None:
        option = config.option
        options = RunOptions(
            ranks=option.ddprepro_gpus,
            device=option.ddprepro_device,
            strict=option.ddprepro_strict,
            timeout=option.ddprepro_timeout,
            jobs=option.ddprepro_jobs,
            cold=option.ddprepro_cold,
            log_dir=Path(option.ddprepro_log_dir).resolve() if option.ddprepro_log_dir else None,
            extras=parse_extras(option.ddprepro_with),
        )
        self._options = select_torch(options, option.ddprepro_torch, option.ddprepro_python)
        config.addinivalue_line("markers", "ddprepro: a case folder, collected by --ddprepro")
        if option.ddprepro_catalog and str(BUILT_IN_CATALOG) not in config.args:  # an xdist worker already has it
            config.args.append(str(BUILT_IN_CATALOG))

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> CaseFile | None:
        """Collect a case. A folder with both scripts but no case.toml is collected too, to report the mistake."""
        folder = file_path.parent
        has_both_scripts = file_path.name == "broken.py" and (folder / "fixed.py").exists()
        lacks_case_toml = has_both_scripts and not (folder / "case.toml").exists()
        if (file_path.name == "case.toml" and not is_known_error_folder(folder)) or lacks_case_toml:
            return CaseFile.from_parent(parent, path=file_path)
        return None

    @pytest.hookimpl(tryfirst=True)  # check the tags before -k deselects the cases that have them
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        tags = config.option.ddprepro_tag
        cases = [item for item in items if isinstance(item, CaseItem)]
        try:
            check_tags(tags, [item.case for item in cases])
        except UsageError as error:
            raise pytest.UsageError(f"ddprepro: {error}") from None
        if deselected := [item for item in cases if tags and set(tags).isdisjoint(item.case.record.tags)]:
            items[:] = [item for item in items if item not in deselected]
            config.hook.pytest_deselected(items=deselected)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        cases = [item.case for item in session.items if isinstance(item, CaseItem)]
        session.config.stash[_SESSION] = CaseSession(cases, self._options, _NotePrinter())
        session.config.add_cleanup(session.config.stash[_SESSION].close)
