"""Gives this process a private view of all files, in which every change goes to an overlay.

Each writable file system becomes the lower layer of an overlay. A user namespace may not use a folder with mount
points under it as a layer. Such a folder is rebuilt from its entries, and the files directly in it are read-only.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from pathlib import Path

from .system_calls import call, enter_mount_namespace

_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 0x1, 0x20, 0x1000, 0x4000, 0x40000
_LOCKED_FLAGS = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC  # statvfs and mount use the same bits for these
LOWER_PATH_FILE = "lower"  # It is beside each upper layer, and has the path of the folder that the layer covers.
_DETACH = 2
_KERNEL_FOLDERS = ("/proc", "/sys", "/dev")
_SHARED_MEMORY = "/dev/shm"


def _mount_points() -> set[str]:
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    escaped = (line.split(b" ")[4] for line in lines)
    return {os.fsdecode(re.sub(rb"\\(\d{3})", lambda octal: bytes([int(octal[1], 8)]), path)) for path in escaped}


def _is_under(path: str, folder: str) -> bool:
    return path != folder and path.startswith(folder.rstrip("/") + "/")


class _RootBuilder:
    """Builds the new root folder, from the top down."""

    def __init__(self, changes: str, mounts: str, boundaries: set[str], options: str) -> None:
        self.changes, self.mounts, self.root = changes, mounts, f"{mounts}/root"
        self.boundaries = boundaries  # the folders that need a mount of their own
        self.options = options

    def bind(self, path: str) -> None:
        call("mount", path, self.root + path, None, _BIND | _RECURSIVE, None)

    def _bind_read_only(self, path: str) -> None:
        self.bind(path)
        call(
            "mount",
            None,
            self.root + path,
            None,
            _REMOUNT | _BIND | _READ_ONLY | os.statvfs(path).f_flag & _LOCKED_FLAGS,
            None,
        )

    def _layer(self, path: str) -> str:
        """Create the upper layer of a folder. Shared memory must stay in memory, so its layer is on the tmpfs."""
        parent = self.mounts if path == _SHARED_MEMORY else self.changes
        layer = f"{parent}/{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}"
        for name in ("upper", "work"):
            os.makedirs(f"{layer}/{name}", exist_ok=True)
        Path(layer, LOWER_PATH_FILE).write_bytes(os.fsencode(path))
        status = os.stat(path)
        os.chmod(f"{layer}/upper", status.st_mode | 0o700)
        with contextlib.suppress(OSError):  # Only root can give a folder to another user.
            os.chown(f"{layer}/upper", status.st_uid, status.st_gid)
        return layer

    def _overlay(self, path: str) -> None:
        layer = self._layer(path)
        lower, upper, work = (re.sub(r"([\\,:])", r"\\\1", name) for name in (path, f"{layer}/upper", f"{layer}/work"))
        call(
            "mount",
            "overlay",
            self.root + path,
            "overlay",
            0,
            f"lowerdir={lower},upperdir={upper},workdir={work}{self.options}",
        )

    def _rebuild(self, folder: str) -> None:
        call("mount", f"{self._layer(folder)}/upper", self.root + folder, None, _BIND, None)
        for entry in os.scandir(folder):
            target = Path(self.root + entry.path)
            if entry.is_symlink():
                with contextlib.suppress(FileExistsError):
                    target.symlink_to(os.readlink(entry.path))
                continue
            target.mkdir(exist_ok=True) if entry.is_dir() else target.touch()
            self.cover(entry.path)

    def _cover_folder(self, folder: str, has_mounts: bool) -> bool:
        """Mount something at the folder's place. Return True if that has covered the mounts under it too."""
        if os.statvfs(folder).f_flag & os.ST_RDONLY:
            self.bind(folder)
            return False
        try:
            self._overlay(folder)
        except OSError:
            if has_mounts and os.access(folder, os.R_OK):
                self._rebuild(folder)
                return True
            self._bind_read_only(folder)  # Some file systems cannot be a layer.
        return False

    def cover(self, path: str) -> None:
        """Make a path appear in the new root, so that nothing at or under it can be changed."""
        below = {other for other in self.boundaries if _is_under(other, path)}
        if path in _KERNEL_FOLDERS:
            self.bind(path)
            below &= {_SHARED_MEMORY}
        elif not os.path.exists(path):  # Another mount hides this mount point, or the user may not reach it.
            return
        elif not os.path.isdir(path):
            self._bind_read_only(path)
        elif self._cover_folder(path, bool(below)):
            return
        for other in sorted(below):
            if not any(_is_under(other, between) for between in below):
                self.cover(other)


def enter(changes: str, mounts: str, shared: list[str], job_folders: list[str]) -> None:
    """Make the overlays the root of this process. Raise OSError if the kernel does not allow that.

    Args:
        changes: the folder that receives every change. If it has the changes of an earlier run, those are visible.
        mounts: an empty folder for mount points.
        shared: folders that stay writable, and that other processes see.
        job_folders: folders in which the job is likely to write. In a user namespace, an overlay cannot change a file
            under another user's folder, so each of these gets an overlay of its own.
    """
    working_folder = os.getcwd()
    boundaries = _mount_points() | {*_KERNEL_FOLDERS, _SHARED_MEMORY}
    options = ""
    try:
        enter_mount_namespace()
    except PermissionError:
        enter_mount_namespace(ids=(os.geteuid(), os.getegid()))
        boundaries |= {os.path.realpath(folder) for folder in job_folders if os.path.isdir(folder)}
        options = ",userxattr"
    call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)
    call("mount", "tmpfs", mounts, "tmpfs", 0, None)
    builder = _RootBuilder(changes, mounts, boundaries, options)
    os.mkdir(builder.root)
    builder.cover("/")
    if os.access(working_folder, os.W_OK) and os.statvfs(builder.root + working_folder).f_flag & os.ST_RDONLY:
        raise OSError(f"the kernel cannot put an overlay on {working_folder}")
    for folder in shared:
        builder.bind(os.path.realpath(folder))
    os.chdir(builder.root)
    call("pivot_root", ".", ".")
    call("umount2", ".", _DETACH)
    os.chdir(working_folder)
