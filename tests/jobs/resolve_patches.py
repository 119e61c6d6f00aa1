"""Imports what each row of the patch table names, and prints the targets as JSON. Run it under `check`."""

import contextlib
import importlib
import json

import torch  # noqa: F401
from ddprepro_probe import patch_table

rows = [*vars(patch_table).items(), *patch_table.COLLECTIVES.items()]
rows += [(f"{name}[{index}]", row) for name, value in rows if type(value) is list for index, row in enumerate(value)]
targets = {}
for name, row in rows:
    if name.startswith("_") or not isinstance(row, patch_table.Symbol):
        continue
    for module in (row.package, row.module, (row.fallback or row).module):
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    is_installed = row.module.startswith("torch") or importlib.util.find_spec(row.module.partition(".")[0])
    if is_installed and row.is_expected():
        targets[name] = [f"{owner.__name__}.{attribute}" for owner, attribute in row.find()]
print(json.dumps(targets))
