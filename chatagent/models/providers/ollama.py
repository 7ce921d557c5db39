"""Ollama support that `ChatOllama` lacks: model profiles, and request fields such as `truncate`."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

import httpx2
from langchain_ollama import ChatOllama

from chatagent.models.http import create_http_client
from chatagent.models.servers import ModelServer

DEFAULT_CONTEXT_SIZE = 8192
_TOP_LEVEL_PARAMETERS = ("think", "keep_alive", "format", "logprobs", "top_logprobs")


def create_chat_model(server: ModelServer, api_key: str, model_name: str) -> ChatOllama:
    """Create a `ChatOllama` whose requests are authenticated and pass through `_rewrite_request`."""

    def create_with_client_options(**options: Any) -> ChatOllama:
        # `reasoning=True` makes LangChain keep any reasoning in the response. `_rewrite_request` decides
        # whether reasoning is requested.
        return ChatOllama(
            model=model_name,
            base_url=server.url,
            reasoning=True,
            async_client_kwargs=options | {"auth": _rewrite_request},
            sync_client_kwargs={"trust_env": False},
        )

    return create_http_client(server, api_key, create_with_client_options)


async def fetch_profile(server: ModelServer, api_key: str, model_name: str) -> dict[str, Any]:
    """Fetch the model's details from Ollama as a LangChain model profile, or return {} on failure.

    The profile is needed because Ollama silently ignores images that the model does not support.
    """
    async with create_http_client(
        server, api_key, partial(httpx2.AsyncClient, follow_redirects=True), timeout=30
    ) as client:
        try:
            details = (await client.post(f"{server.url}/api/show", json={"model": model_name})).json()
            capabilities, model_info = details["capabilities"], details.get("model_info") or {}
        except httpx2.HTTPError, ValueError, KeyError, TypeError:
            return {}  # the chat request will report the error
    return {
        "tool_calling": "tools" in capabilities,
        "image_inputs": "vision" in capabilities,
        "reasoning_output": "thinking" in capabilities,
        "max_input_tokens": model_info.get(f"{model_info.get('general.architecture')}.context_length"),
    }


def _rewrite_request(request: Any) -> Any:
    """Return `request` with Ollama's silent truncation disabled and its top-level parameters in place.

    `ChatOllama` sends all parameters in `options`, so those in `_TOP_LEVEL_PARAMETERS` are moved out of it.
    """
    body = json.loads(request.content)
    del body["think"]
    options: Mapping[str, Any] = body.get("options", {})
    body |= {key: options[key] for key in _TOP_LEVEL_PARAMETERS if key in options}
    body["options"] = {key: value for key, value in options.items() if key not in _TOP_LEVEL_PARAMETERS}
    headers = {name: value for name, value in request.headers.items() if name != "content-length"}
    body |= {"truncate": False, "shift": False}
    # The `ollama` package's client is built on httpx, not httpx2, and accepts only its own `Request` class.
    return type(request)(
        request.method, request.url, headers=headers, json=body, extensions=request.extensions
    )
