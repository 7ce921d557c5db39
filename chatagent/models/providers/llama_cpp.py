"""Probing a llama.cpp server for limitations that it does not report as errors."""

from contextlib import suppress

import httpx2

from chatagent.models.http import create_http_client
from chatagent.models.servers import ModelServer


async def ignores_tools(server: ModelServer, api_key: str, model_name: str) -> bool:
    """Return whether the model's chat template ignores tools, or False if the probe fails.

    llama.cpp accepts a request with tools even if the template does not render them.
    """
    with suppress(httpx2.HTTPError, ValueError, LookupError, TypeError):
        async with create_http_client(server, api_key, httpx2.AsyncClient, timeout=5) as client:
            response = await client.get(
                f"{server.url.removesuffix('/v1')}/props", params={"model": model_name}
            )
        return response.json()["chat_template_caps"]["supports_tools"] is False
    return False
