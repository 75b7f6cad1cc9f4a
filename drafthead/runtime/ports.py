"""TCP ports for servers in other processes, which take a port's number and bind it much later."""

import socket
from contextlib import suppress

import psutil


def reserve_port() -> socket.socket:
    """A socket that holds a free port. Until it is closed, the system gives that port to nobody who asks for any.

    It never listens, so it accepts nothing, and a server that names the port can bind it as often as it restarts.
    macOS allows that only if the two addresses differ, so this takes the wildcard and leaves loopback to the server.
    """
    holder = socket.socket()
    for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):  # servers set one or the other
        holder.setsockopt(socket.SOL_SOCKET, option, 1)
    holder.bind(("", 0))
    return holder


def descendant_listens(pid: int, port: int) -> bool:
    """Whether a process that `pid` started, directly or not, listens on the port."""
    with suppress(psutil.NoSuchProcess):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                if any(each.status == "LISTEN" and each.laddr.port == port for each in process.net_connections("tcp")):
                    return True
    return False
