"""Running a command so that nothing that it writes lasts.

The first choice is an overlay in a private mount namespace. Where the kernel allows none, a write guard refuses every
change to an existing file, and the new files are removed after the run. The command's side of both is in
probe/programs/sandbox.py.
"""

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ddprepro.errors import UsageError, describe_os_error
from ddprepro.probe.programs.overlay_root import LOWER_PATH_FILE
from ddprepro.probe.programs.write_guard import CREATED, REFUSED, read_journal
from ddprepro.process.start_probe_program import program_command
from ddprepro.text import one_line

TRACKERS_OFF = {  # These variables keep experiment trackers from uploading a run.
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_START_ONLINE": "0",
    "COMET_AUTO_LOG_DISABLE": "1",
}


class NoSandbox(UsageError):
    """The kernel allows no kind of sandbox."""


def _copy(*arguments: str | Path) -> None:
    """Copy with cp, because shutil cannot copy the special files by which an overlay marks a deleted file."""
    result = subprocess.run(["cp", "--archive", "--reflink=auto", *arguments], capture_output=True, errors="replace")
    if result.returncode:
        raise UsageError(f"cannot keep the files that the command saved: {one_line(result.stderr)}")


@dataclass(frozen=True)
class Sandbox:
    """The sandbox of one run. `folder` holds its overlays, or else the journal of its write guard."""

    folder: Path
    has_overlay: bool
    shared: Path  # the only folder that the command can really write to
    is_isolated: bool = False  # True if the command cannot signal other processes, where the kernel can prevent that
    has_private_network: bool = False  # True if the command has no network but its own loopback interface

    @property
    def _changes(self) -> Path:
        return self.folder / "changes"

    @property
    def settings(self) -> dict[str, object]:
        """The arguments with which a process enters the sandbox."""
        return {
            "changes": str(self._changes),
            "mounts": str(self.folder / "mounts") if self.has_overlay else None,
            "shared": [str(self.shared)],
            "isolated": self.is_isolated,
            "private_network": self.has_private_network,
        }

    @property
    def wrapper(self) -> list[str]:
        """The words to put before a command."""
        return program_command("sandbox", **self.settings)

    def _journal(self, kind: bytes) -> list[str]:
        return [] if self.has_overlay else list(dict.fromkeys(read_journal(self._changes.read_bytes(), kind)))

    def refused_file(self) -> str | None:
        """Return the first existing file that the command tried to change, if there is no overlay."""
        return next(iter(self._journal(REFUSED)), None)

    def changed_files(self) -> set[str]:
        """Return the existing files and folders that the command has changed or deleted, or has tried to."""
        changed = set(self._journal(REFUSED))
        for name in self._changes.glob(f"*/{LOWER_PATH_FILE}") if self.has_overlay else ():
            lower, upper = os.fsdecode(name.read_bytes()), name.with_name("upper")
            for folder, _, files in os.walk(upper):  # An overlay marks what is deleted with a special file.
                paths = (os.path.normpath(os.path.join(lower, os.path.relpath(folder, upper), file)) for file in files)
                changed.update(filter(os.path.lexists, paths))
        return changed

    def _new_paths(self) -> list[str]:
        """Return the paths that the command has created, without those that are inside one of the others."""
        paths = set(self._journal(CREATED))
        outermost = (path for path in paths if paths.isdisjoint(map(str, Path(path).parents)))
        return sorted(filter(os.path.lexists, outermost))

    def save_changes(self, destination: Path) -> None:
        """Copy what the command has written so far into a new folder, for `start_from`."""
        destination.mkdir()
        if self.has_overlay:
            layers = [path.relative_to(self._changes) for path in self._changes.glob("*/upper")]
            for layer in layers:
                (destination / layer.parent).mkdir()
                _copy(self._changes / layer, destination / layer)
            return
        paths = [path for path in self._new_paths() if not path.startswith("/dev/shm/")]
        (destination / "paths").write_bytes(b"".join(CREATED + os.fsencode(path) + b"\0" for path in paths))
        for number, path in enumerate(paths):
            _copy(path, destination / str(number))

    def start_from(self, saved: Path) -> None:
        """Make the files that `save_changes` copied from another run appear to this one."""
        if self.has_overlay:
            _copy("--no-target-directory", saved, self._changes)
            return
        for number, path in enumerate(read_journal((saved / "paths").read_bytes(), CREATED)):
            source = saved / str(number)
            if os.path.lexists(path):
                raise UsageError(f"another program has created {path} while ddprepro was using that name")
            with self._changes.open("ab") as journal:
                for entry in [source, *source.rglob("*")]:
                    journal.write(CREATED + os.fsencode(Path(path, entry.relative_to(source))) + b"\0")
            _copy(source, path)

    def remove_new_files(self) -> None:
        """Remove what the command has created under the write guard, but not a file that another program has added.

        The journal has the names that a file had when it was created. So in a folder that has been renamed since, the
        files are recognised by their names alone.
        """
        names = set(map(os.path.basename, self._journal(CREATED)))
        for top in self._new_paths():
            entries = os.walk(top, topdown=False) if not os.path.islink(top) else []
            inner = [Path(folder, name) for folder, folders, files in entries for name in (*files, *folders)]
            for path in [*inner, Path(top)]:
                if path.name in names or path.is_socket():
                    with contextlib.suppress(OSError):
                        path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()


@dataclass(frozen=True)
class Sandboxes:
    """A source of sandboxes, of the best kind that works on this machine."""

    parent: Path
    has_overlay: bool
    shared: Path
    is_isolated: bool = False
    has_private_network: bool = False

    @contextlib.contextmanager
    def new(self, shared: Path | None = None) -> Iterator[Sandbox]:
        """Make a sandbox. `shared` replaces the writable folder that the sandboxes otherwise have in common."""
        with tempfile.TemporaryDirectory(prefix="ddp", dir=self.parent, ignore_cleanup_errors=True) as name:
            sandbox = Sandbox(
                Path(name), self.has_overlay, shared or self.shared, self.is_isolated, self.has_private_network
            )
            (sandbox.folder / "mounts").mkdir()
            sandbox._changes.mkdir() if self.has_overlay else sandbox._changes.touch()
            try:
                yield sandbox
            finally:
                sandbox.remove_new_files()

    def _problem(self, cwd: Path | None) -> str | None:
        """Run a real command in a sandbox of this kind, and return why it failed, or None if it worked."""
        try:
            with self.new() as sandbox:
                command = [*sandbox.wrapper, shutil.which("touch") or "touch", str(self.shared)]
                result = subprocess.run(
                    command, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
                )
        except OSError as error:
            return describe_os_error(error)
        return one_line(result.stderr.rpartition("your files:")[2]) if result.returncode else None

    def isolated(self, cwd: Path | None) -> "Sandboxes":
        """Return sandboxes that also keep a command from other processes and from the network, as far as that works."""
        offline = replace(self, is_isolated=True, has_private_network=True)
        return offline if offline._problem(cwd) is None else replace(self, is_isolated=True)

    @classmethod
    def choose(cls, scratch: Path, shared: Path, cwd: Path | None) -> "Sandboxes":
        """Try each kind with a real command. Raise NoSandbox if none works.

        The disk of a container is often an overlay itself, which cannot hold another one, but /dev/shm can.
        """
        problems = []
        for parent, has_overlay in ((scratch, True), (Path("/dev/shm"), True), (scratch, False)):
            sandboxes = cls(parent, has_overlay, shared)
            if (problem := sandboxes._problem(cwd)) is None:
                return sandboxes
            problems.append(problem)
        reasons = "; ".join(dict.fromkeys(problems))
        raise NoSandbox(f"your files cannot be protected here, since neither an overlay nor seccomp works ({reasons})")
