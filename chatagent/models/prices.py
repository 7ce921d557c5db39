"""Calculating the cost of a reply from the price data bundled with genai-prices, without network access."""

import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

lazy import genai_prices

from chatagent.models.servers import ModelServer

_PROVIDER_ID_BY_API = {"openai": "openai", "responses": "openai", "anthropic": "anthropic"}


def list_price_sources(
    provider: str, server: ModelServer | None, profile: Mapping[str, Any]
) -> list[dict[str, str]]:
    """Return the providers whose prices may apply, in order of preference, as `calc_price` keywords.

    The model's name is not sufficient, because any server can host an open-weights model at its own price.
    """
    if server is None:
        return [{"provider_id": provider}] if provider else []
    sources = [] if server.is_loopback else [{"provider_api_url": server.address}]
    # A server that offers a closed-weights model must be a proxy for the model's vendor.
    if profile.get("open_weights") is False and server.api in _PROVIDER_ID_BY_API:
        sources.append({"provider_id": _PROVIDER_ID_BY_API[server.api]})
    return sources


@cache
def preload_price_data() -> threading.Thread:
    """Start importing the price data, once, and return the importing thread.

    The import takes about 0.1 seconds, which can overlap with the streaming of a reply.
    """
    loader = threading.Thread(target=import_module, args=["genai_prices.data"], daemon=True)
    loader.start()
    return loader


def calculate_cost(
    usage_metadata: Mapping[str, Any], model_name: str, price_sources: list[dict[str, str]]
) -> float | None:
    """Return the cost in US dollars of LangChain's `usage_metadata`, or None if no source has a price."""
    preload_price_data().join()
    details = usage_metadata.get("input_token_details") or {}
    cache_write_counts = (details.get(key) or 0 for key in ("cache_creation", "ephemeral_5m_input_tokens"))
    usage = genai_prices.Usage(
        input_tokens=usage_metadata["input_tokens"],
        cache_read_tokens=details.get("cache_read") or 0,
        cache_write_tokens=sum(cache_write_counts),
        output_tokens=usage_metadata["output_tokens"],
    )
    for source in price_sources:
        with suppress(LookupError, ValueError):  # an unknown model, or inconsistent token counts
            return float(genai_prices.calc_price(usage, model_name, **source).total_price)  # type: ignore[call-overload]
    return None
