"""Whether another user could have put a file where we are about to load it from."""

import grp
import os
import pwd
import stat
from pathlib import Path

FOLDER_MODE = 0o755  # For the cache's folders, which a lax umask must not open to others.


def why_untrusted(path: Path) -> str | None:
    """None if only this user and root can change the file or folder."""
    status = path.stat()
    # Whoever owns ACCL's own files is trusted already. In a rootless container that is how root's
    # files appear.
    if status.st_uid not in (0, os.geteuid(), Path(__file__).stat().st_uid):
        return f"another user (uid {status.st_uid}) owns it"
    if stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_ISVTX:
        return None  # As in /tmp, others can add entries, but cannot replace ours.
    if status.st_mode & stat.S_IWOTH:
        return "every user can write to it (`chmod go-w` ends that)"
    if status.st_mode & stat.S_IWGRP and not _is_private_group(status.st_gid, status.st_uid):
        return f"the users of group {status.st_gid} can write to it (`chmod go-w` ends that)"
    return None


def _is_private_group(gid: int, uid: int) -> bool:
    """Many systems give each user a group of their own, and a umask of 002."""
    try:
        group, owner = grp.getgrgid(gid), pwd.getpwuid(uid).pw_name
    except KeyError:
        return False
    return group.gr_name == owner and set(group.gr_mem) <= {owner}
