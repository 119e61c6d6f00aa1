"""Creating a new case from the template, for `ddprepro new`."""

from pathlib import Path

from ddprepro.errors import UsageError


def write_new_case(folder: Path) -> None:
    if folder.exists() or folder.is_symlink():
        raise UsageError(f"{folder} already exists; choose another name")
    try:
        folder.mkdir(parents=True)
        for template in Path(__file__).with_name("template").glob("*.*"):
            (folder / template.name).write_bytes(template.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot create {folder}: {error.strerror}") from None
