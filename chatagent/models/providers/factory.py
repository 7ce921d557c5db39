"""Create the LangChain chat model for each provider API.

Each SDK is imported on first use, inside `create_chat_model`, which `ModelConnection` calls under a lock.
"""

import os
import re
from functools import partial
from typing import Any, cast

from langchain_core.language_models import BaseChatModel
lazy import anthropic
lazy import httpx2
lazy import openai
lazy from langchain.chat_models import init_chat_model
lazy from langchain_openai import ChatOpenAI

from chatagent.errors import ModelFailure, UsageError
from chatagent.models.error_translation import translate_error
from chatagent.models.http import READ_TIMEOUT_SECONDS, create_http_client
from chatagent.models.servers import ModelServer
from chatagent.models.specs import SPEC_HINT
from chatagent.system.directories import get_config_path
lazy from chatagent.models.providers import ollama
lazy from chatagent.models.providers.anthropic_compat import AnthropicChatModel
lazy from chatagent.models.providers.openai_compatible import OpenAICompatibleChatModel

_OPENAI_MODEL_PATTERN = re.compile(r"gpt-(?!oss)|chatgpt-|o\d")


def create_chat_model(server: ModelServer, api: str, model_name: str, api_key: str) -> BaseChatModel:
    """Create the chat model for `model_name` on `server`. `api` is one of `API_NAMES`."""
    if api == "ollama":
        return ollama.create_chat_model(server, api_key, model_name)
    if api == "openai":
        return _create_compatible_model(server, model_name, api_key)
    options: dict[str, Any] = {"model": model_name, "base_url": server.url, "timeout": READ_TIMEOUT_SECONDS}
    # Without `require_finish_signal`, a stream that ends prematurely would count as a complete reply.
    options |= {"require_finish_signal": True, "stream_chunk_timeout": None}
    if api == "anthropic":
        client = create_http_client(server, api_key, anthropic.DefaultAsyncHttpxClient)
        return AnthropicChatModel(**options, api_key=cast(Any, api_key or "none"), http_async_client=client)

    async def get_api_key() -> str:  # with an async key callback, LangChain creates no sync client
        return api_key or "none"

    options |= {
        "api_key": get_api_key,
        "http_async_client": create_http_client(server, api_key, openai.DefaultAsyncHttpxClient),
    }
    options |= {"openai_proxy": None, "output_version": None, "http_socket_options": ()}
    # Without `store=False`, OpenAI retains each response for 30 days.
    return ChatOpenAI(**options, use_responses_api=True, store=False)


def _create_compatible_model(server: ModelServer, model_name: str, api_key: str) -> BaseChatModel:
    """Create the chat model for a server with the OpenAI Chat Completions API."""
    client_factory = partial(httpx2.AsyncClient, headers=_read_openai_headers(), follow_redirects=True)
    # A gateway may offer OpenAI's models, whose profiles only langchain-openai has.
    profile = (
        create_chat_model(server, "responses", model_name, api_key).profile
        if _OPENAI_MODEL_PATTERN.match(model_name)
        else None
    )
    return OpenAICompatibleChatModel(
        model=model_name,
        url=server.url,
        client=create_http_client(server, api_key, client_factory),
        profile=profile,
    )


def _read_openai_headers() -> dict[str, str]:
    """Return the headers that OpenAI's SDK reads from the environment.

    `create_http_client` removes them from requests to the servers in the config file, and after a redirect to
    another origin.
    """
    lines = (line.partition(":") for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines())
    headers = {
        "OpenAI-Organization": os.environ.get("OPENAI_ORG_ID") or os.environ.get("OPENAI_ORGANIZATION"),
        "OpenAI-Project": os.environ.get("OPENAI_PROJECT_ID"),
    }
    headers |= {name.strip(): value.strip() for name, colon, value in lines if colon}
    return {name: value for name, value in headers.items() if value is not None}


def create_langchain_model(spec: str) -> BaseChatModel:
    """Create the chat model for `spec` with LangChain's `init_chat_model`.

    Raises:
        UsageError: LangChain does not know the provider.
        ModelFailure: The provider's package is not installed, or its constructor failed.
    """
    provider, _, name = spec.partition(":")
    try:
        return init_chat_model(name, model_provider=provider)
    except ImportError as error:  # its message includes the install command
        raise ModelFailure(f"{error}.") from error
    except Exception as error:
        if "Unsupported provider" in str(error):
            hint = f"{SPEC_HINT} For a server of your own, add [providers.{provider}] to {get_config_path()}."
            raise UsageError(f"Neither the config nor LangChain has a provider {provider!r}.", hint) from None
        raise translate_error(error, spec) from None
