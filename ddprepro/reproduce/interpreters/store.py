"""The built environments: finding, sharing and removing them."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ddprepro.catalog.versions import in_range, release_of
from ddprepro.errors import UsageError
from ddprepro.process.cache import cache_folder
from ddprepro.reproduce.interpreters import uv
from ddprepro.reproduce.interpreters.build import build
from ddprepro.reproduce.interpreters.recipe import Release, is_exact, newest_release, parse_version, version_range


@dataclass(frozen=True)
class StoredEnvironment:
    version: str

    @property
    def folder(self) -> Path:
        return cache_folder() / "envs" / f"torch-{self.version}"

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    @property
    def marker(self) -> Path:
        """Written last and removed first, so that only a finished build has it."""
        return self.folder / "ddprepro-ready"

    @property
    def is_ready(self) -> bool:
        return self.marker.exists() and self.python.exists()  # the link dangles once its Python is uninstalled

    @property
    def python_version(self) -> str:
        return next(self.folder.glob("lib/python3.*")).name.removeprefix("python")

    def size(self) -> int:
        return sum(
            os.lstat(os.path.join(folder, name)).st_size for folder, _, names in os.walk(self.folder) for name in names
        )

    @contextlib.contextmanager
    def locked(self, how: int) -> Iterator[None]:
        """Shared by the runs that use it; exclusive for its removal."""
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{self.folder}.use", "w") as file:
            fcntl.flock(file, how)
            yield

    def discard(self) -> None:
        self.marker.unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)

    def remove(self) -> None:
        try:
            with self.locked(fcntl.LOCK_EX | fcntl.LOCK_NB):
                self.discard()
        except BlockingIOError:
            raise UsageError(f"torch {self.version} is in use by another run, and was not removed") from None


def stored_environments(request: str = "latest") -> list[StoredEnvironment]:
    """Those that fit the request, oldest first, finished or not."""
    versions = [path.name.removeprefix("torch-") for path in (cache_folder() / "envs").glob("torch-*") if path.is_dir()]
    return [StoredEnvironment(v) for v in sorted(versions, key=release_of) if in_range(v, version_range(request))]


def environments_to_remove(requests: list[str]) -> list[StoredEnvironment]:
    chosen = []
    for request in requests:
        fitting = stored_environments("latest" if request == "all" else parse_version(request))
        if not fitting and request != "all":
            raise UsageError(f"no environment for torch {request} has been built; 'ddprepro env' lists them")
        chosen += fitting[-1:] if request == "latest" else fitting
    return list(dict.fromkeys(chosen))


def newest_available(allowed: str, notify: uv.Notify) -> Release | None:
    """The newest release in a range of versions: by the package index or, without one, among those built."""
    try:
        return newest_release(allowed)
    except uv.NoNetwork:
        ready = [built for built in stored_environments() if built.is_ready and in_range(built.version, allowed)]
        if not ready:
            raise
        notify(f"The package index cannot be reached: using torch {ready[-1].version}, the newest one built that fits")
        return Release(ready[-1].version, [ready[-1].python_version])


def _find(request: str, notify: uv.Notify) -> Release:
    if release := newest_available(version_range(request), notify):
        return release
    raise UsageError(f"the package index has no torch {request} for this platform")


def _choose(request: str, notify: uv.Notify) -> tuple[StoredEnvironment, Release | None]:
    ready = [environment for environment in stored_environments(request) if environment.is_ready]
    if ready and is_exact(request):
        return ready[-1], None
    release = _find(request, notify)
    return StoredEnvironment(release.version), release


def _ensure_built(environment: StoredEnvironment, release: Release | None, notify: uv.Notify, drop: bool) -> None:
    from filelock import FileLock, Timeout  # like uv, needed only to build

    lock = FileLock(f"{environment.folder}.build")
    try:
        held = lock.acquire(timeout=0)
    except Timeout:
        notify(f"Waiting for another run to build torch {environment.version}")
        held = lock.acquire()
    with held:
        if environment.is_ready:
            return
        environment.discard()
        try:
            build(release or _find(environment.version, notify), environment.folder, notify, keep_downloads=not drop)
            environment.marker.touch()
        finally:
            if not environment.is_ready:
                environment.discard()


@contextlib.contextmanager
def use_environment(request: str, notify: uv.Notify, drop: bool = False) -> Iterator[str]:
    """The interpreter for a requested torch version, built if need be."""
    environment, release = _choose(request, notify)
    try:
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(environment.locked(fcntl.LOCK_SH))
                _ensure_built(environment, release, notify, drop)
            except OSError as error:
                raise UsageError(
                    f"cannot build in {environment.folder}: {error.strerror}; DDPREPRO_CACHE_DIR sets another place"
                ) from None
            yield str(environment.python)
    finally:
        if drop and environment.folder.exists():
            try:
                environment.remove()
            except UsageError as error:
                notify(str(error))
