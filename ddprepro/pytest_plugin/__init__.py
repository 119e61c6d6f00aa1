"""pytest --ddprepro. pytest loads this module in every run, so it only declares the options."""

from __future__ import annotations  # pytest 6 lacks these types, and must still start

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("ddprepro", "ddprepro's cases; the options are those of 'ddprepro run'").addoption
    add("--ddprepro", action="store_true", help="Collect each case folder as a test.")
    add("--ddprepro-catalog", action="store_true", help="The same, and collect ddprepro's own cases too.")
    add("--ddprepro-tag", action="append", default=[], metavar="T", help="Only cases with this tag; may be repeated.")
    add("--ddprepro-gpus", type=int, default=2, metavar="N", help="Ranks to start (default: 2).")
    add("--ddprepro-device", choices=["auto", "cpu", "cuda"], default="auto", help="Where the ranks run.")
    add("--ddprepro-strict", action="store_true", help="Fail for want of a GPU or a module.")
    add("--ddprepro-timeout", type=float, metavar="S", help="Seconds for each script.")
    add("--ddprepro-jobs", type=int, metavar="N", help="Scripts of one case to run at once.")
    add("--ddprepro-cold", action="store_true", help="Start every script with the command that a user would type.")
    add("--ddprepro-torch", metavar="VERSION", help="Build or reuse an environment: 2.11, latest or affected.")
    add("--ddprepro-with", action="append", default=[], metavar="PACKAGE", help="Add a package to that environment.")
    add("--ddprepro-python", metavar="PATH", help="Test the torch of this interpreter.")
    add("--ddprepro-log-dir", metavar="DIR", help="Keep every script's output under this folder.")


def pytest_configure(config: pytest.Config) -> None:
    if not (config.getoption("ddprepro") or config.getoption("ddprepro_catalog")):
        # One in addopts is a default. One that was typed must not leave a run green that tested no case.
        if typed := [word for word in map(str, config.invocation_params.args) if word.startswith("--ddprepro-")]:
            raise pytest.UsageError(f"{typed[0]} needs --ddprepro or --ddprepro-catalog")
        return
    if not hasattr(pytest, "StashKey"):
        raise pytest.UsageError("--ddprepro needs pytest 7 or later")
    from ddprepro.errors import UsageError, require_linux, system_errors_as_usage_errors

    try:
        require_linux()
        from ddprepro.pytest_plugin.cases import Cases

        with system_errors_as_usage_errors():
            config.pluginmanager.register(Cases(config), "ddprepro-cases")
    except UsageError as error:
        raise pytest.UsageError(f"ddprepro: {error}") from None
