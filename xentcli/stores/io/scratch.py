"""The scratch folder beside a local output."""

import os
from contextlib import suppress

from xentcli.stores.io.durable import replace_file
from xentcli.stores.io.locks import Lock
from xentcli.stores.paths import absolute, ancestors, beside


def scratch_folder(path: str) -> str:
    return beside(path, "xent")


def displaced(path: str) -> str:
    """Where the old folder waits while the new one moves in, if the two cannot be exchanged."""
    return os.path.join(scratch_folder(path), "displaced")


def displace(path: str) -> None:
    """Moves the folder aside. If the scratch folder's name is shortened, a file in it gives the full one."""
    if not scratch_folder(path).endswith(f"{os.path.basename(path)}.xent"):
        replace_file(os.path.join(scratch_folder(path), "name"), [os.fsencode(os.path.basename(path))])
    os.rename(path, displaced(path))


def move_back(path: str) -> None:
    """Restores a folder that a killed job left displaced. The caller must hold the lock."""
    if not os.path.lexists(path) and os.path.lexists(displaced(path)):
        os.rename(displaced(path), path)


def restore_displaced(path: str) -> bool:
    """Restores the path or a folder above it, if displaced. Returns whether the path now exists."""
    for folder in (path, *ancestors(path)):
        if os.path.lexists(displaced(folder)) and (lock := Lock(folder)).acquire():
            try:
                move_back(folder)
            finally:
                lock.release()
    return os.path.exists(path)


def restore_members(folder: str) -> None:
    """Restores a folder's displaced members, which a listing would otherwise miss."""
    with suppress(FileNotFoundError, NotADirectoryError):
        for name in os.listdir(folder):
            if name.startswith(".") and name.endswith(".xent"):
                owner = name[1:].removesuffix(".xent")
                with suppress(OSError), open(os.path.join(folder, name, "name"), "rb") as file:
                    owner = os.fsdecode(file.read())
                if not os.path.lexists(path := absolute(os.path.join(folder, owner))):
                    restore_displaced(path)


def clear_scratch(path: str) -> None:
    scratch = scratch_folder(path)
    if not os.path.isdir(scratch):
        return
    import shutil  # It loads two compressors, which a job that writes nothing need not wait for.

    # Rename first, so that stray tasks cannot write on, and nothing half deleted is ever resumed.
    for name in os.listdir(scratch):
        os.rename(os.path.join(scratch, name), os.path.join(scratch, f"gone-{os.urandom(4).hex()}"))
    try:
        shutil.rmtree(scratch)
    except PermissionError:
        # What was replaced may have had read-only folders.
        for folder, _, _ in os.walk(scratch):
            os.chmod(folder, 0o700)
        shutil.rmtree(scratch)
