"""Finds, builds, locks and removes the cached environments of other torch versions."""

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from ddprepro.catalog.versions import in_range, release_of
from ddprepro.errors import UsageError
from ddprepro.files import replace_file
from ddprepro.masking import Masker
from ddprepro.process.cache_folder import cache_folder
from ddprepro.reproduce.interpreters import uv
from ddprepro.reproduce.interpreters.build_environment import build_venv
from ddprepro.reproduce.interpreters.extra_packages import Extras, hash_extras
from ddprepro.reproduce.interpreters.resolver import TorchRelease, is_exact, newest_release, parse_version, to_specifier

_FOLDER_NAME = re.compile(r"torch-(\d+(?:\.\d+)*)(?:\+([0-9a-f]{8}))?")


class StoredEnvironment:
    """A virtual environment for one torch release in the cache folder. It may not have been built yet."""

    def __init__(self, version: str, extras_hash: str) -> None:
        self.version = version
        self.extras_hash = extras_hash  # identifies the --with packages; empty if there are none
        suffix = f"+{extras_hash}" if extras_hash else ""
        self.folder = cache_folder() / "envs" / f"torch-{version}{suffix}"
        self.python = self.folder / "bin" / "python"
        # This file marks a finished build. It is written last and removed first, and lists the --with packages.
        self.ready_marker = self.folder / "ddprepro-ready"
        # This file marks even an unfinished build as ddprepro's. It is written first and removed last.
        self.owner_marker = self.folder / "ddprepro-environment"

    @property
    def is_owned(self) -> bool:
        """True if ddprepro created this folder, and may therefore delete it."""
        return self.owner_marker.is_file() or self.ready_marker.is_file()

    def check_safe_to_build(self) -> None:
        """Raise UsageError if the folder holds files that ddprepro did not create."""
        is_empty = self.folder.is_dir() and not any(self.folder.iterdir())
        if os.path.lexists(self.folder) and not (is_empty or self.is_owned):
            raise UsageError(
                f"{self.folder} is not marked as built by ddprepro, so it was left as it is; "
                "move it, or set DDPREPRO_CACHE_DIR to another folder"
            )

    @property
    def is_ready(self) -> bool:
        return self.ready_marker.exists() and self.python.exists()  # the base Python may have been uninstalled

    @property
    def extras(self) -> list[str]:
        return self.ready_marker.read_text(encoding="utf-8").splitlines() if self.is_ready else []

    def size(self) -> int:
        """Return the total size of the environment's files in bytes."""
        paths = (os.path.join(folder, name) for folder, _, names in os.walk(self.folder) for name in names)
        return sum(os.lstat(path).st_size for path in paths)

    @contextlib.contextmanager
    def locked(self, lock_mode: int) -> Iterator[None]:
        """Hold the environment's lock. Runs that use it take a shared lock, and removal takes an exclusive lock."""
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{self.folder}.use", "a") as file:
            fcntl.flock(file, lock_mode)
            yield

    def delete_files(self) -> None:
        """Delete the environment, if ddprepro built it."""
        if not self.is_owned:
            return
        if not self.owner_marker.exists():
            self.ready_marker.rename(self.owner_marker)
        self.ready_marker.unlink(missing_ok=True)
        for path in set(self.folder.iterdir()) - {self.owner_marker}:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
        self.owner_marker.unlink()
        if not self.folder.is_symlink():
            self.folder.rmdir()

    def remove(self) -> None:
        """Delete the environment, or raise UsageError if another run is using it."""
        try:
            with self.locked(fcntl.LOCK_EX | fcntl.LOCK_NB):
                self.delete_files()
        except BlockingIOError:
            raise UsageError(f"torch {self.version} is in use by another run, and was not removed") from None


def python_version_of(python: str | Path) -> str:
    """Return the minor Python version, such as '3.12', of the interpreter of a built environment."""
    return next(Path(python).parent.parent.glob("lib/python3.*")).name.removeprefix("python")


def stored_environments(request: str = "latest") -> list[StoredEnvironment]:
    """Return the finished and unfinished environments that match a torch version, oldest first. "latest" lists all."""
    names = (_FOLDER_NAME.fullmatch(path.name) for path in sorted((cache_folder() / "envs").glob("torch-*")))
    environments = [StoredEnvironment(*name.groups("")) for name in names if name]
    matching = [env for env in environments if in_range(env.version, to_specifier(request)) and env.is_owned]
    return sorted(matching, key=lambda environment: release_of(environment.version))


def environments_to_remove(requests: list[str]) -> list[StoredEnvironment]:
    """Return the environments that the values of `env --remove` select: versions, "latest" or "all"."""
    chosen = []
    for request in requests:
        matching = stored_environments("latest" if request == "all" else parse_version(request))
        if not matching and request != "all":
            raise UsageError(f"no environment for torch {request} has been built; 'ddprepro env' lists them")
        chosen += [env for env in matching if request != "latest" or env.version == matching[-1].version]
    return list({environment.folder: environment for environment in chosen}.values())


def newest_available(specifier: str, notify: uv.Notify, extras_hash: str = "") -> TorchRelease | None:
    """Return the newest release that matches a specifier. Without a network, choose among the built environments."""
    try:
        return newest_release(specifier)
    except uv.NoNetwork:
        matching = [env for env in stored_environments() if in_range(env.version, specifier)]
        if not (ready := [env for env in matching if env.is_ready and env.extras_hash == extras_hash]):
            raise
        notify(f"The package index cannot be reached. Using torch {ready[-1].version}, which is already built.")
        return TorchRelease(ready[-1].version, [python_version_of(ready[-1].python)])


def _require_release(request: str, notify: uv.Notify, extras_hash: str) -> TorchRelease:
    if release := newest_available(to_specifier(request), notify, extras_hash):
        return release
    raise UsageError(f"the package index has no torch {request} for this platform")


def _ensure_built(
    environment: StoredEnvironment, release: TorchRelease | None, notify: uv.Notify, drop: bool, extras: Extras
) -> bool:
    """Build the environment unless it is ready or another run builds it first. Return True if this call built it."""
    from filelock import FileLock, Timeout  # imported here because, like uv, it is needed only to build

    lock = FileLock(f"{environment.folder}.build")
    try:
        held = lock.acquire(timeout=0)
    except Timeout:
        notify(f"Waiting for another run to build torch {environment.version}.")
        held = lock.acquire()
    with held:
        if environment.is_ready:
            return False
        environment.delete_files()
        environment.folder.mkdir(exist_ok=True)
        environment.owner_marker.touch()
        try:
            release = release or _require_release(environment.version, notify, environment.extras_hash)
            build_venv(release, environment.folder, notify, keep_downloads=not drop, extras=extras)
            replace_file(environment.ready_marker, Masker().text("\n".join(extras)))
        finally:
            if not environment.is_ready:
                environment.delete_files()
    return True


@contextlib.contextmanager
def use_environment(request: str, notify: uv.Notify, drop: bool = False, extras: Extras = ()) -> Iterator[str]:
    """Yield the interpreter for a requested torch version, and build its environment first if necessary.

    With `drop`, the environment is removed afterwards if this call built it.
    """
    environment = StoredEnvironment(request, hash_extras(extras))
    release = None
    if not (is_exact(request) and environment.is_ready):  # otherwise the package index need not be queried
        release = _require_release(request, notify, environment.extras_hash)
        environment = StoredEnvironment(release.version, environment.extras_hash)
    was_built_here = False
    try:
        with contextlib.ExitStack() as stack:
            try:
                environment.check_safe_to_build()
                stack.enter_context(environment.locked(fcntl.LOCK_SH))
                was_built_here = _ensure_built(environment, release, notify, drop, extras)
            except OSError as error:
                raise uv.CacheNotWritable(
                    f"cannot build in {environment.folder}: {error.strerror}; set DDPREPRO_CACHE_DIR to another folder"
                ) from None
            yield str(environment.python)
    finally:
        if drop and was_built_here:
            try:
                environment.remove()
            except (UsageError, OSError) as error:
                notify(str(error))
