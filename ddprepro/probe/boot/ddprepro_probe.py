"""Makes the probe importable as `ddprepro_probe`, even on an interpreter that does not have ddprepro installed."""

import importlib.util
import os
import sys

_folder = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_spec = importlib.util.spec_from_file_location(__name__, os.path.join(_folder, "__init__.py"))
assert _spec
sys.modules[__name__] = importlib.util.module_from_spec(_spec)
