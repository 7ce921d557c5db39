"""Listing the models of the configured servers. Listings are cached for when a server is unreachable."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple
lazy import asyncio

lazy import httpx2

from chatagent.errors import ChatError
from chatagent.models.servers import ModelServer, ProviderTables, list_servers
from chatagent.system.directories import get_cache_directory
from chatagent.text import escape_controls
lazy from chatagent.models.http import create_http_client
lazy from chatagent.system.event_loop import Job

LIST_TIMEOUT_SECONDS = 10
_LIST_PATH_BY_API = {"anthropic": "/v1/models?limit=1000", "ollama": "/api/tags"}


class ModelListing(NamedTuple):
    """The models that a server offers.

    Attributes:
        server: The server.
        specs: The `provider:name` spec of each model.
        error: Why the request failed, in which case `specs` comes from the cache, or "".
    """

    server: ModelServer
    specs: list[str]
    error: str = ""


def list_configured_servers(providers: ProviderTables) -> list[ModelServer]:
    """Return the servers in `providers`, and each built-in provider with a key, a URL or its executable."""

    def is_configured(server: ModelServer) -> bool:
        is_ollama_installed = server.name == "ollama" and shutil.which("ollama")
        return bool(not server.has_default_url or os.environ.get(server.key_env) or is_ollama_installed)

    return list(filter(is_configured, list_servers(providers)))


def get_cached_listing(server: ModelServer) -> ModelListing:
    """Return the last listing that was fetched from `server`, or an empty listing."""
    return ModelListing(server, _build_specs(server, _read_cache().get(server.address, [])))


async def fetch_listing(server: ModelServer) -> ModelListing:
    """Fetch and cache the models of `server`. On failure, return the cached listing with `error` set."""
    try:
        api_key = await asyncio.to_thread(server.load_api_key)
        async with (
            create_http_client(server, api_key, httpx2.AsyncClient, LIST_TIMEOUT_SECONDS) as client,
            asyncio.timeout(LIST_TIMEOUT_SECONDS),
        ):
            headers = {"anthropic-version": "2023-06-01"} if server.api == "anthropic" else {}
            response = await client.get(
                server.url + _LIST_PATH_BY_API.get(server.api, "/models"), headers=headers
            )
        names = sorted(set(_parse_model_names(response.raise_for_status().json())))
    except ChatError as error:
        error_text = error.cause
    except httpx2.HTTPStatusError as error:
        error_text = f"{server.address} returned HTTP {error.response.status_code}."
    except httpx2.HTTPError, TimeoutError:
        error_text = f"Cannot connect to {server.address}."
    except ValueError, LookupError, TypeError, AttributeError:
        error_text = f"{server.address} did not return a list of models."
    else:
        with suppress(OSError):
            get_cache_directory().mkdir(parents=True, exist_ok=True)
            (get_cache_directory() / "offers.json").write_text(
                json.dumps(_read_cache() | {server.address: names})
            )
        return ModelListing(server, _build_specs(server, names))
    return get_cached_listing(server)._replace(error=error_text)


def fetch_all_listings(providers: ProviderTables) -> list[ModelListing]:
    """Fetch the listings of all configured servers concurrently, and wait for them."""

    async def fetch_concurrently() -> list[ModelListing]:
        return await asyncio.gather(*map(fetch_listing, list_configured_servers(providers)))

    return Job(fetch_concurrently()).result()


def _parse_model_names(body: Any) -> Iterator[str]:
    """Yield the model names in a listing's JSON `body`, except names with control characters."""
    entries = body if isinstance(body, list) else body["data" if "data" in body else "models"]
    for entry in entries or ():
        if (name := entry.get("id") or entry["name"]) == escape_controls(name):
            yield name


def _build_specs(server: ModelServer, names: list[str]) -> list[str]:
    return [f"{server.name}:{name}" for name in names]


def _read_cache() -> dict[str, list[str]]:
    """Return the cached model names by server address, or {} if the cache is unreadable."""
    try:
        return dict(json.loads((get_cache_directory() / "offers.json").read_text()))
    except OSError, ValueError:
        return {}
