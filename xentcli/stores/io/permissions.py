"""Giving a new file the permissions of the one that it replaces or copies, so that nobody gains access."""

import errno
import os
import stat
from contextlib import suppress

from xentcli.stores.io.filesystems import if_supported

ACL_ATTRIBUTES = ("system.posix_acl_access", "system.posix_acl_default", "system.nfs4_acl")
GROUP_AND_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def copy_permissions(old: str, new: str, withheld: int = 0) -> None:
    """Copies owner, group, ACL and mode, less the bits `withheld`. If any fails, the mode is narrowed."""
    wanted, found = os.stat(old), os.stat(new)
    if (wanted.st_uid, wanted.st_gid) != (found.st_uid, found.st_gid):
        # One at a time, since a user who may not give a file away may still set its group.
        for owner in ((-1, wanted.st_gid), (wanted.st_uid, -1)):
            with suppress(OSError):
                os.chown(new, *owner)
        found = os.stat(new)
    mode, acls, inherited = stat.S_IMODE(wanted.st_mode) & ~withheld, _acls(old), _acls(new)
    if found.st_gid != wanted.st_gid:
        # Another group gets only what both the old group and everyone else had.
        shared = 0 if acls else mode >> 3 & mode & stat.S_IRWXO
        mode, acls = mode & ~GROUP_AND_OTHERS | shared << 3 | shared, {}
    try:
        for name in inherited.keys() - acls.keys():
            os.removexattr(new, name)
        for name, value in acls.items() - inherited.items():
            os.setxattr(new, name, value)
    except OSError:
        mode &= ~GROUP_AND_OTHERS
    if acls != inherited or mode != stat.S_IMODE(found.st_mode):
        # The file is ours, so "not permitted" means that the file system has no modes.
        with if_supported(errno.EPERM):
            os.chmod(new, mode)


def _acls(path: str) -> dict[str, bytes]:
    if hasattr(os, "listxattr"):
        with if_supported():
            return {name: os.getxattr(path, name) for name in os.listxattr(path) if name in ACL_ATTRIBUTES}
    return {}


def copy_with_mode(old: str, new: str) -> None:
    from shutil import copyfile

    copyfile(old, new)
    copy_mode(old, new)


def copy_mode(old: str, new: str) -> None:
    """Copies the mode, so that a private file stays private. A folder's owner keeps full access."""
    mode = os.stat(old).st_mode & 0o777 | (0o700 if os.path.isdir(old) else 0)
    # With an ACL, the group bits are the ACL's mask, and may grant more than the group had.
    if "system.posix_acl_access" in _acls(old):
        mode &= ~stat.S_IRWXG
    # The file is ours, so "not permitted" means that the file system has no modes.
    with if_supported(errno.EPERM):
        os.chmod(new, mode)
