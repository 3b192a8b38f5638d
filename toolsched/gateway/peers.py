"""Which user has the other end of a TCP connection within this machine. Only Linux tells.

It is asked through sock_diag(7), which looks up one socket, where /proc/net/tcp would list all.
"""

import socket
import struct
import sys
from contextlib import suppress
from typing import Any, NamedTuple

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ANY = 0xFFFFFFFF  # for the states, and for each half of the cookie
_TCP_LISTEN = 10
_HEADER = struct.Struct("=IHH8x")  # nlmsghdr: length, type, flags
_REQUEST = struct.Struct("=BB2xI36s4xII")  # inet_diag_req_v2: family, protocol, states, id, cookie
_ENDS = struct.Struct("!HH16s16s")
_REPLY = struct.Struct("=xB62xII")  # inet_diag_msg: state, uid, inode

Address = tuple[Any, ...]


class _SocketInfo(NamedTuple):
    state: int
    uid: int
    inode: int  # 0 once its process has closed it, and `uid` may then be wrong


def can_tell_users(listener: socket.socket) -> bool:
    anywhere = "::" if listener.family == socket.AF_INET6 else "0.0.0.0"
    return _look_up(listener.getsockname(), (anywhere, 0)) is not None


def user_of(peer: Address, own: Address) -> int | None:
    """The id of the user whose socket at `peer` is connected to `own`, if one still is."""
    found = _look_up(peer, own)
    return found.uid if found and found.inode and found.state != _TCP_LISTEN else None


def _look_up(local: Address, remote: Address) -> _SocketInfo | None:
    if sys.platform != "linux":
        return None
    family = socket.AF_INET6 if ":" in local[0] else socket.AF_INET
    hosts = (socket.inet_pton(family, each[0]) for each in (local, remote))
    ends = _ENDS.pack(local[1], remote[1], *hosts)
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, _ANY, ends, _ANY, _ANY)
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST)
    with (
        suppress(OSError),
        socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel,
    ):
        kernel.send(header + request)
        reply = kernel.recv(4096, socket.MSG_DONTWAIT)  # the kernel has answered within `send`
        if _HEADER.unpack_from(reply)[1] == _SOCK_DIAG_BY_FAMILY:
            return _SocketInfo(*_REPLY.unpack_from(reply, _HEADER.size))
    return None
