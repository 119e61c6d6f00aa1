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
from ddprepro.reproduce.interpreters.extras import Extras, key_of
from ddprepro.reproduce.interpreters.recipe import Release, is_exact, newest_release, parse_version, version_range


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


def python_version_of(python: str | Path) -> str:
    """For an interpreter of a built environment."""
    return next(Path(python).parent.parent.glob("lib/python3.*")).name.removeprefix("python")


def stored_environments(request: str = "latest") -> list[StoredEnvironment]:
    """Those that fit the request, oldest first, finished or not."""
    names = [path.name.removeprefix("torch-") for path in (cache_folder() / "envs").glob("torch-*") if path.is_dir()]
    fitting = [name for name in sorted(sorted(names), key=release_of) if in_range(name, version_range(request))]
    return [StoredEnvironment(*name.split("+", 1)) for name in fitting]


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
) -> None:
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
            release = release or _find(environment.version, notify, environment.key)
            build(release, environment.folder, notify, keep_downloads=not drop, extras=extras)
            environment.marker.write_text("\n".join(extras), encoding="utf-8")
        finally:
            if not environment.is_ready:
                environment.discard()


@contextlib.contextmanager
def use_environment(request: str, notify: uv.Notify, drop: bool = False, extras: Extras = ()) -> Iterator[str]:
    """The interpreter for a requested torch version, built if need be."""
    environment, release = _choose(request, key_of(extras), notify)
    try:
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(environment.locked(fcntl.LOCK_SH))
                _ensure_built(environment, release, notify, drop, extras)
            except OSError as error:
                raise uv.NoRoom(
                    f"cannot build in {environment.folder}: {error.strerror}; DDPREPRO_CACHE_DIR sets another place"
                ) from None
            yield str(environment.python)
    finally:
        if drop and environment.folder.exists():
            try:
                environment.remove()
            except UsageError as error:
                notify(str(error))
