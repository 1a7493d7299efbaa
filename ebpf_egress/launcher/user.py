"""Decides which user the command runs as."""

import errno
import grp
import os
import pwd

from ebpf_egress.errors import InvalidInput
from ebpf_egress.launcher import syscalls

# To setresuid, the next number means "leave it as it is".
_HIGHEST_ID = 2**32 - 2


class User:
    """The user is `--user NAME_OR_UID[:GROUP]`, or else whoever called sudo, or else root."""

    def __init__(self, wanted: str | None) -> None:
        if wanted is None:
            wanted = os.environ.get("SUDO_UID", "0")
        name, _, group = wanted.partition(":")
        number = _number(name)
        try:
            account = pwd.getpwnam(name) if number is None else pwd.getpwuid(number)
        except KeyError:
            if number is None:
                raise InvalidInput(f'there is no user "{name}"; give --user a name or a uid') from None
            account = pwd.struct_passwd((name, "", number, number, "", "/", ""))
        self.name, self.home, self.uid = account.pw_name, account.pw_dir, account.pw_uid
        self.gid = _group(group) if group else account.pw_gid
        self.groups = [self.gid] if group or self.uid == 0 else os.getgrouplist(self.name, self.gid)

    def become(self) -> None:
        """Take this identity, with no capability and no way to gain one."""
        for capability in range(64):
            try:
                syscalls.prctl(syscalls.PR_CAPBSET_DROP, capability)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                break  # This is past the last capability that this kernel has.
        os.setgroups(self.groups)
        os.setresgid(self.gid, self.gid, self.gid)
        os.setresuid(self.uid, self.uid, self.uid)
        syscalls.clear_capabilities()
        syscalls.prctl(syscalls.PR_SET_NO_NEW_PRIVS, 1)


def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) <= 10 and int(text) <= _HIGHEST_ID else None


def _group(name: str) -> int:
    number = _number(name)
    try:
        return grp.getgrnam(name).gr_gid if number is None else number
    except KeyError:
        raise InvalidInput(f'there is no group "{name}"; give --user USER:GROUP a name or a gid') from None
