"""Builds a virtual environment for one torch release with uv."""

import subprocess
from pathlib import Path

from ddprepro.errors import UsageError
from ddprepro.files import replace_file
from ddprepro.masking import Masker
from ddprepro.reproduce.interpreters import uv
from ddprepro.reproduce.interpreters.extra_packages import Extras
from ddprepro.reproduce.interpreters.resolver import TorchRelease, choose_recipe
from ddprepro.text import one_line

_MAIN_PACKAGES = ("torch==", "torchvision==", "numpy==")
_IMPORT_CHECK = """
import contextlib, torch, torchvision
with contextlib.suppress(Exception):
    import torch.distributed.launch, ipykernel.kernelapp, torch.utils.tensorboard
"""


class ExtrasFailed(UsageError):
    """The --with packages could not be installed. This error occurs only after torch has been downloaded."""


def build_venv(release: TorchRelease, folder: Path, notify: uv.Notify, keep_downloads: bool, extras: Extras) -> None:
    """Create an environment in `folder`, install torch and the other packages, and check that torch imports.

    The import check also compiles the packages to bytecode. uv does not do that, and a run with PYTHONDONTWRITEBYTECODE
    would compile them again every time.
    """
    recipe = choose_recipe(release, extras)
    must_download = recipe.python == recipe.python_version
    main_packages = [pin.replace("==", " ") for pin in recipe.pins if pin.startswith(_MAIN_PACKAGES)]
    python_source = "to be downloaded" if must_download else recipe.python
    notify(f"Building {folder} with Python {recipe.python_version} ({python_source}).")
    packages = f"{', '.join(main_packages)} and {len(recipe.pins) - len(main_packages)} more packages"
    if any(pin.startswith("nvidia-") for pin in recipe.pins):
        packages += ", including CUDA libraries (several GB)"
    notify(f"Downloading {packages}, unless uv has cached them.")
    try:
        uv.run(notify, "venv", "--no-project", "--allow-existing", "--python", recipe.python, str(folder))
    except UsageError as error:
        if not must_download:
            raise
        raise UsageError(
            f"torch {release.version} needs Python {' or '.join(release.pythons)}. None is installed, and uv could not "
            f"download one; install one with pyenv or the system's package manager. The cause: {error}"
        ) from None
    python = str(folder / "bin" / "python")
    flags = [*recipe.index_flags, *([] if keep_downloads else ["--no-cache"])]
    uv.run(notify, "pip", "install", "--python", python, "--only-binary=:all:", *flags, *recipe.pins)
    if extras:
        notify(Masker().text(f"Adding {', '.join(extras)}") + ".")
        requirements = folder / "ddprepro-requirements.txt"
        replace_file(requirements, "\n".join([*recipe.constraints, *extras]), private=True)  # a URL may hold a token
        try:
            uv.run(notify, "pip", "install", "--python", python, *flags, "--requirements", str(requirements))
        except (uv.CacheNotWritable, uv.NoNetwork):
            raise
        except UsageError as error:
            raise ExtrasFailed(f"the --with packages could not be installed: {error}") from None
    notify("Checking that torch and torchvision can be imported.")
    import_check = subprocess.run([python, "-I", "-c", _IMPORT_CHECK], capture_output=True, text=True, errors="replace")
    if import_check.returncode:
        last_line = one_line(import_check.stderr.strip().rpartition("\n")[2])
        raise UsageError(f"torch {release.version} was installed, but cannot be imported here: {last_line}")
