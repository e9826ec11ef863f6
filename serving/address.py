"""The address that a server listens on."""

import ipaddress
import logging
import socket

from omnijax.errors import InputError
from omnijax.serving import limits
from omnijax.serving.settings import Settings

logger = logging.getLogger(__name__)


def bind(host: str, port: int, settings: Settings) -> socket.socket:
    """Takes the port before the model loads, so that a port in use is reported at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # Connections inherit it.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * limits.UNREAD_REPLY_S)
        listener.bind(address)
    except OSError as error:
        raise InputError(f"cannot listen on {host}:{port}: {error.strerror}; choose another --host or --port") from None
    if not (settings.api_key or ipaddress.ip_address(listener.getsockname()[0]).is_loopback):
        logger.warning("Anyone who can reach this address can use the server and its voices; see --api-key")
    return listener


def url_of(host: str, port: int) -> str:
    """As a browser takes it."""
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
