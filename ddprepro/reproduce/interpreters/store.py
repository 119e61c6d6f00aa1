"""The built environments: finding, sharing and removing them."""

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ddprepro.catalog.versions import in_range, release_of
from ddprepro.errors import UsageError
from ddprepro.files import replace_file
from ddprepro.masking import Masker
from ddprepro.process.cache import cache_folder
from ddprepro.reproduce.interpreters import uv
from ddprepro.reproduce.interpreters.build import build
from ddprepro.reproduce.interpreters.extras import Extras, key_of
from ddprepro.reproduce.interpreters.recipe import Release, is_exact, newest_release, parse_version, version_range

_FOLDER_NAME = re.compile(r"torch-(\d+(?:\.\d+)*)(?:\+([0-9a-f]{8}))?")


@dataclass(frozen=True)
class StoredEnvironment:
    version: str
    key: str = ""  # of the packages that --with added

    @property
    def folder(self) -> Path:
        return cache_folder() / "envs" / (f"torch-{self.version}" + (f"+{self.key}" if self.key else ""))

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    @property
    def marker(self) -> Path:
        """Written last and removed first, so that only a finished build has it. It lists what --with added."""
        return self.folder / "ddprepro-ready"

    @property
    def owner_marker(self) -> Path:
        """This file is written first and removed last, so that an unfinished build is known to be ddprepro's."""
        return self.folder / "ddprepro-environment"

    @property
    def is_ours(self) -> bool:
        return self.owner_marker.is_file() or self.marker.is_file()

    def require_free_or_ours(self) -> None:
        is_empty = self.folder.is_dir() and not any(self.folder.iterdir())
        if os.path.lexists(self.folder) and not (is_empty or self.is_ours):
            raise UsageError(
                f"{self.folder} is not marked as built by ddprepro, so it was left as it is; "
                "move it, or set DDPREPRO_CACHE_DIR to another folder"
            )

    @property
    def is_ready(self) -> bool:
        return self.marker.exists() and self.python.exists()  # the link dangles once its Python is uninstalled

    @property
    def extras(self) -> list[str]:
        return self.marker.read_text(encoding="utf-8").splitlines() if self.is_ready else []

    def size(self) -> int:
        return sum(
            os.lstat(os.path.join(folder, name)).st_size for folder, _, names in os.walk(self.folder) for name in names
        )

    @contextlib.contextmanager
    def locked(self, how: int) -> Iterator[None]:
        """Shared by the runs that use it; exclusive for its removal."""
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{self.folder}.use", "a") as file:
            fcntl.flock(file, how)
            yield

    def discard(self) -> None:
        """Delete the environment, if ddprepro built it."""
        if not self.is_ours:
            return
        if not self.owner_marker.exists():
            self.marker.rename(self.owner_marker)
        self.marker.unlink(missing_ok=True)
        for path in set(self.folder.iterdir()) - {self.owner_marker}:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
        self.owner_marker.unlink()
        if not self.folder.is_symlink():
            self.folder.rmdir()

    def remove(self) -> None:
        try:
            with self.locked(fcntl.LOCK_EX | fcntl.LOCK_NB):
                self.discard()
        except BlockingIOError:
            raise UsageError(f"torch {self.version} is in use by another run, and was not removed") from None


def python_version_of(python: str | Path) -> str:
    """For an interpreter of a built environment."""
    return next(Path(python).parent.parent.glob("lib/python3.*")).name.removeprefix("python")


def stored_environments(request: str = "latest") -> list[StoredEnvironment]:
    """Those that fit the request, oldest first, finished or not."""
    names = (_FOLDER_NAME.fullmatch(path.name) for path in sorted((cache_folder() / "envs").glob("torch-*")))
    found = [StoredEnvironment(*name.groups("")) for name in names if name]
    fitting = [one for one in found if in_range(one.version, version_range(request)) and one.is_ours]
    return sorted(fitting, key=lambda environment: release_of(environment.version))


def environments_to_remove(requests: list[str]) -> list[StoredEnvironment]:
    chosen = []
    for request in requests:
        fitting = stored_environments("latest" if request == "all" else parse_version(request))
        if not fitting and request != "all":
            raise UsageError(f"no environment for torch {request} has been built; 'ddprepro env' lists them")
        chosen += [one for one in fitting if request != "latest" or one.version == fitting[-1].version]
    return list(dict.fromkeys(chosen))


def newest_available(allowed: str, notify: uv.Notify, key: str = "") -> Release | None:
    """The newest release in a range of versions: by the package index or, without one, among those built."""
    try:
        return newest_release(allowed)
    except uv.NoNetwork:
        ready = [
            one for one in stored_environments() if one.is_ready and one.key == key and in_range(one.version, allowed)
        ]
        if not ready:
            raise
        notify(f"The package index cannot be reached: using torch {ready[-1].version}, the newest one built that fits")
        return Release(ready[-1].version, [python_version_of(ready[-1].python)])


def _find(request: str, notify: uv.Notify, key: str) -> Release:
    if release := newest_available(version_range(request), notify, key):
        return release
    raise UsageError(f"the package index has no torch {request} for this platform")


def _choose(request: str, key: str, notify: uv.Notify) -> tuple[StoredEnvironment, Release | None]:
    ready = [one for one in stored_environments(request) if one.is_ready and one.key == key]
    if ready and is_exact(request):
        return ready[-1], None
    release = _find(request, notify, key)
    return StoredEnvironment(release.version, key), release


def _ensure_built(
    environment: StoredEnvironment, release: Release | None, notify: uv.Notify, drop: bool, extras: Extras
) -> bool:
    """Return True if this call built the environment."""
    from filelock import FileLock, Timeout  # like uv, needed only to build

    lock = FileLock(f"{environment.folder}.build")
    try:
        held = lock.acquire(timeout=0)
    except Timeout:
        notify(f"Waiting for another run to build torch {environment.version}")
        held = lock.acquire()
    with held:
        if environment.is_ready:
            return False
        environment.discard()
        environment.folder.mkdir(exist_ok=True)
        environment.owner_marker.touch()
        try:
            release = release or _find(environment.version, notify, environment.key)
            build(release, environment.folder, notify, keep_downloads=not drop, extras=extras)
            replace_file(environment.marker, Masker().text("\n".join(extras)))
        finally:
            if not environment.is_ready:
                environment.discard()
    return True


@contextlib.contextmanager
def use_environment(request: str, notify: uv.Notify, drop: bool = False, extras: Extras = ()) -> Iterator[str]:
    """The interpreter for a requested torch version, built if need be. `drop` removes it afterwards if it was built."""
    environment, release = _choose(request, key_of(extras), notify)
    was_built_here = False
    try:
        with contextlib.ExitStack() as stack:
            try:
                environment.require_free_or_ours()
                stack.enter_context(environment.locked(fcntl.LOCK_SH))
                was_built_here = _ensure_built(environment, release, notify, drop, extras)
            except OSError as error:
                raise uv.NoRoom(
                    f"cannot build in {environment.folder}: {error.strerror}; DDPREPRO_CACHE_DIR sets another place"
                ) from None
            yield str(environment.python)
    finally:
        if drop and was_built_here:
            try:
                environment.remove()
            except (UsageError, OSError) as error:
                notify(str(error))
