"""The pytest plugin that runs cases as tests (`pytest --ddprepro`).

pytest loads this module in every run, so it only declares the options. The rest is imported if the plugin is enabled.
"""

from __future__ import annotations  # pytest 6 lacks the types that are used here, and must still start

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("ddprepro", "run ddprepro cases as tests, with the options of 'ddprepro run'").addoption
    add("--ddprepro", action="store_true", help="Collect each case folder as a test.")
    add("--ddprepro-catalog", action="store_true", help="Like --ddprepro, and also collect the built-in cases.")
    add("--ddprepro-tag", action="append", default=[], metavar="T", help="Select cases with this tag. Repeatable.")
    add("--ddprepro-gpus", type=int, default=2, metavar="N", help="The number of ranks to start (default: 2).")
    add("--ddprepro-device", choices=["auto", "cpu", "cuda"], default="auto", help="The device of the ranks.")
    add("--ddprepro-strict", action="store_true", help="Fail if a GPU or a module is missing.")
    add("--ddprepro-timeout", type=float, metavar="S", help="Stop each script after S seconds.")
    add("--ddprepro-jobs", type=int, metavar="N", help="Run N scripts of a case at once.")
    add("--ddprepro-cold", action="store_true", help="Start each script as a new process, and not as a fork.")
    add("--ddprepro-torch", metavar="VERSION", help="Install and use this torch: 2.11, latest or affected.")
    add("--ddprepro-with", action="append", default=[], metavar="PACKAGE", help="Also install this package.")
    add("--ddprepro-python", metavar="PATH", help="Use this Python interpreter and its torch.")
    add("--ddprepro-log-dir", metavar="DIR", help="Keep the output of every script in this folder.")


def pytest_configure(config: pytest.Config) -> None:
    """Enable the plugin if --ddprepro or --ddprepro-catalog is given.

    Without them, another --ddprepro-* option on the command line is an error, because the run would pass without
    testing any case. In addopts such an option is only a default, and is allowed.
    """
    if not (config.getoption("ddprepro") or config.getoption("ddprepro_catalog")):
        if typed := [word for word in map(str, config.invocation_params.args) if word.startswith("--ddprepro-")]:
            raise pytest.UsageError(f"{typed[0]} needs --ddprepro or --ddprepro-catalog")
        return
    if not hasattr(pytest, "StashKey"):
        raise pytest.UsageError("--ddprepro needs pytest 7 or later")
    from ddprepro.errors import UsageError, require_linux, system_errors_as_usage_errors

    try:
        require_linux()
        from ddprepro.pytest_plugin.cases import CasePlugin

        with system_errors_as_usage_errors():
            config.pluginmanager.register(CasePlugin(config), "ddprepro-cases")
    except UsageError as error:
        raise pytest.UsageError(f"ddprepro: {error}") from None
