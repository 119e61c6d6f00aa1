"""Installs torch and torchvision from PyTorch's own index, as `--torch` does: `python -m tools.install_torch`.

A machine with no GPU gets the small CPU build. If that index cannot be used, nothing is installed, and pip later takes
the build of its own index.
"""

import importlib.util
import re
import subprocess
import sys
import sysconfig

from ddprepro.errors import UsageError
from ddprepro.reproduce.interpreters import uv
from ddprepro.reproduce.interpreters.resolver import resolve_on_pytorch_index


def _pip_has_own_index() -> bool:
    """Return True if pip's configuration or its environment variables replace the default index."""
    settings = subprocess.run([sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True).stdout
    return bool(re.search(r"(?m)^[^=]*\.(index-url|no-index)=", settings))


def main() -> None:
    if importlib.util.find_spec("torch") or _pip_has_own_index():
        return
    try:
        if resolved := resolve_on_pytorch_index(["torch", "torchvision"], sysconfig.get_python_version()):
            pins, flags = resolved
            print(f"Installing {', '.join(pin for pin in pins if pin.startswith('torch'))} from PyTorch's own index.")
            # The cases start much sooner with bytecode, which pip would write too.
            uv.run(print, "pip", "install", "--python", sys.executable, "--compile-bytecode", *flags, *pins)
            return
    except UsageError as error:
        print(error)
    print("PyTorch's own index was not used, so pip installs its default build of torch, with CUDA (about 6 GB).")


if __name__ == "__main__":
    main()
