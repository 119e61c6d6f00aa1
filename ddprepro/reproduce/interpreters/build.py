"""Building one environment."""

import subprocess
from pathlib import Path

from ddprepro.errors import UsageError
from ddprepro.files import replace_file
from ddprepro.masking import Masker
from ddprepro.reproduce.interpreters import uv
from ddprepro.reproduce.interpreters.extras import Extras
from ddprepro.reproduce.interpreters.recipe import Release, choose_recipe
from ddprepro.text import one_line

_MAIN_PACKAGES = ("torch==", "torchvision==", "numpy==")
_TRIAL = """
import contextlib, torch, torchvision
with contextlib.suppress(Exception):
    import torch.distributed.launch, ipykernel.kernelapp, torch.utils.tensorboard
"""


class ExtrasFailed(UsageError):
    """It shows only once torch has been downloaded."""


def build(release: Release, folder: Path, notify: uv.Notify, keep_downloads: bool, extras: Extras) -> None:
    recipe = choose_recipe(release, extras)
    must_download = recipe.python == recipe.python_version
    main = [pin.replace("==", " ") for pin in recipe.pins if pin.startswith(_MAIN_PACKAGES)]
    with_cuda = any(pin.startswith("nvidia-") for pin in recipe.pins)
    notify(f"Building {folder} on Python {recipe.python_version} ({'to download' if must_download else recipe.python})")
    notify(
        f"Downloading what uv has not cached of {', '.join(main)} and {len(recipe.pins) - len(main)} more packages"
        + (", CUDA libraries among them (several GB)" if with_cuda else "")
    )
    try:
        uv.work("venv", "--no-project", "--allow-existing", "--python", recipe.python, str(folder), notify=notify)
    except UsageError as error:
        if not must_download:
            raise
        raise UsageError(
            f"torch {release.version} needs Python {' or '.join(release.pythons)}. None is installed, and uv could not "
            f"download one; install one with pyenv or the system's package manager. The cause: {error}"
        ) from None
    python = str(folder / "bin" / "python")
    flags = [*recipe.index_flags, *([] if keep_downloads else ["--no-cache"])]
    uv.work("pip", "install", "--python", python, "--only-binary=:all:", *flags, *recipe.pins, notify=notify)
    if extras:
        notify(Masker().text(f"Adding {', '.join(extras)}"))
        wanted = folder / "ddprepro-requirements.txt"
        replace_file(wanted, "\n".join([*recipe.limits, *extras]), private=True)  # a URL may hold a token
        try:
            uv.work("pip", "install", "--python", python, *flags, "--requirements", str(wanted), notify=notify)
        except (uv.NoRoom, uv.NoNetwork):
            raise
        except UsageError as error:
            raise ExtrasFailed(f"the packages of --with could not be installed: {error}") from None
    notify("Checking that torch and torchvision import")
    # This also compiles them, which uv does not, and which a run under PYTHONDONTWRITEBYTECODE would repeat for ever.
    trial = subprocess.run([python, "-I", "-c", _TRIAL], capture_output=True, text=True, errors="replace")
    if trial.returncode:
        said = one_line(trial.stderr.strip().rpartition("\n")[2])
        raise UsageError(f"torch {release.version} was installed, but does not import on this machine: {said}")
