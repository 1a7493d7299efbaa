"""Refuses the system calls that would carry data past the cgroup's hooks. The daemon compiles this once."""

import errno
import os
import socket
import termios

from ebpf_egress.errors import CannotEnforce

# Raw, ICMP and MPTCP sockets of the IP families are left to the kernel hook, which logs its refusals.
_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)

_REFUSED = {
    # A ring makes sockets without calling socket(). On ENOSYS its users fall back to epoll.
    "io_uring_setup": errno.ENOSYS,
    "io_uring_enter": errno.ENOSYS,
    "io_uring_register": errno.ENOSYS,
    # request_key has the kernel start a helper outside the cgroup, and one of those looks up names.
    # The others would open the keyring inherited from root.
    "request_key": errno.ENOSYS,
    "add_key": errno.ENOSYS,
    "keyctl": errno.ENOSYS,
    "bpf": errno.EPERM,
}


def compile_filter() -> bytes:
    """Compile the filter to classic BPF. A call through an ABI that it does not cover kills the process."""
    try:
        import pyseccomp as seccomp
    except (OSError, RuntimeError) as error:
        raise CannotEnforce(f"cannot load libseccomp ({error}); install the libseccomp2 package") from error

    rules = seccomp.SyscallFilter(seccomp.ALLOW)
    rules.set_attr(seccomp.Attr.ACT_BADARCH, seccomp.KILL_PROCESS)
    other_abis = {
        seccomp.Arch.X86_64: (seccomp.Arch.X86, seccomp.Arch.X32),
        seccomp.Arch.AARCH64: (seccomp.Arch.ARM,),
    }
    for abi in other_abis.get(seccomp.system_arch(), ()):
        rules.add_arch(abi)

    for call, code in _REFUSED.items():
        rules.add_rule(seccomp.ERRNO(code), call)

    # The kernel ignores the upper half of these arguments, so no value may slip through by setting it.
    unsupported = seccomp.ERRNO(errno.EAFNOSUPPORT)
    rules.add_rule(unsupported, "socket", seccomp.Arg(0, seccomp.GT, max(_FAMILIES)))
    for family in range(max(_FAMILIES)):
        if family not in _FAMILIES:
            rules.add_rule(unsupported, "socket", seccomp.Arg(0, seccomp.EQ, family))
    rules.add_rule(
        unsupported,
        "socket",
        seccomp.Arg(0, seccomp.EQ, socket.AF_NETLINK),
        seccomp.Arg(2, seccomp.NE, socket.NETLINK_ROUTE),
    )
    rules.add_rule(unsupported, "socketpair", seccomp.Arg(0, seccomp.NE, socket.AF_UNIX))

    # These type into the terminal, for the caller's shell to run afterwards.
    for request in (termios.TIOCSTI, termios.TIOCLINUX):
        is_request = seccomp.Arg(1, seccomp.MASKED_EQ, 0xFFFFFFFF, request)
        rules.add_rule(seccomp.ERRNO(errno.EPERM), "ioctl", is_request)

    with open(os.memfd_create("seccomp"), "w+b", buffering=0) as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()
