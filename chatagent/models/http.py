"""Creating an HTTP client that sends a server's API key only to that server."""

import os
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from chatagent.errors import ModelFailure
from chatagent.models.servers import ModelServer

READ_TIMEOUT_SECONDS = 600  # reasoning, or prompt processing on a slow server, can take minutes
_SAFE_HEADER_PREFIXES = (
    "host", "accept", "connection", "content-", "transfer-", "user-agent",
    "anthropic-version", "anthropic-beta", "x-stainless-",
)  # fmt: skip


def create_http_client[Client](
    server: ModelServer,
    api_key: str,
    client_factory: Callable[..., Client],
    timeout: float = READ_TIMEOUT_SECONDS,
) -> Client:
    """Create an HTTP client for `server`.

    Args:
        server: The server. A loopback server is never reached through a proxy.
        api_key: The key to send with each request to the server's origin, or "".
        client_factory: Creates the client from keyword arguments of `httpx2.AsyncClient`.
        timeout: The timeout in seconds.

    Raises:
        ModelFailure: `api_key` has an invalid character, or a proxy variable is invalid.
    """
    server_url = urlsplit(server.url)
    credential = (
        ("x-api-key", api_key) if server.api == "anthropic" else ("authorization", f"Bearer {api_key}")
    )
    if not (api_key.isascii() and api_key.isprintable()):
        raise ModelFailure(
            f"The key in {server.key_source} contains a non-ASCII or control character.", "Copy it again."
        )

    async def restrict_credentials(request: Any) -> None:
        """Remove the headers that are not meant for the request's destination, and add `api_key`.

        The SDKs add keys, account IDs and headers from their environment variables regardless of the URL.
        """
        is_same_origin = (request.url.scheme, request.url.host, request.url.port) == origin
        if server.is_from_config or not is_same_origin:  # a redirect can change the origin
            for name in [name for name in request.headers if not name.startswith(_SAFE_HEADER_PREFIXES)]:
                if not (
                    is_same_origin and server_url.username and request.headers[name].startswith("Basic ")
                ):
                    del request.headers[name]
        if api_key and is_same_origin:
            request.headers.update([credential])

    port = None if server_url.port == {"http": 80, "https": 443}[server_url.scheme] else server_url.port
    origin = server_url.scheme, server_url.hostname, port
    try:
        return client_factory(
            event_hooks={"request": [restrict_credentials]}, timeout=timeout, trust_env=not server.is_loopback
        )
    except ValueError as error:
        if "proxy" not in str(error).lower():
            raise
        proxy_variables = [
            name for name in os.environ if name.upper() in ("ALL_PROXY", "HTTP_PROXY", "HTTPS_PROXY")
        ]
        hint = "It must begin with http://, https://, socks5:// or socks5h://."
        raise ModelFailure(
            f"The proxy in {' or '.join(proxy_variables)} is not a supported URL.", hint
        ) from None
