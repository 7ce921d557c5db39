"""Resolving a provider's name to its server's URL, API and key. This module has no slow imports."""

import os
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

from chatagent.errors import ModelFailure, UsageError, describe_exception
from chatagent.text import truncate_to_line

ProviderTables = Mapping[str, Mapping[str, Any]]  # the config's `[providers.NAME]` tables, by name
KEY_COMMAND_TIMEOUT_SECONDS = 120  # the command may prompt for a passphrase
_EMBEDDED_ADDRESS = "this machine"

# The providers that need no configuration: (API, default URL, environment variables that override the URL).
_BUILT_IN_PROVIDERS = {
    "openai": ("openai", "https://api.openai.com/v1", "OPENAI_BASE_URL", "OPENAI_API_BASE"),
    "anthropic": ("anthropic", "https://api.anthropic.com", "ANTHROPIC_API_URL", "ANTHROPIC_BASE_URL"),
    "ollama": ("ollama", "http://127.0.0.1:11434", "OLLAMA_HOST"),
    # langchain-deepseek is not used: it does not send reasoning back, which the API requires.
    "deepseek": ("openai", "https://api.deepseek.com/v1", "DEEPSEEK_API_BASE"),
}
# Initial values for a new `[providers.NAME]` table.
PROVIDER_TEMPLATES = {
    "lmstudio": {"url": "http://localhost:1234/v1"},
    "openrouter": {"url": "https://openrouter.ai/api/v1", "key_env": "OPENROUTER_API_KEY"},
    "llamacpp": {"url": "http://localhost:8080/v1"},
    "vllm": {"url": "http://localhost:8000/v1"},
    "gemini": {"url": "https://generativelanguage.googleapis.com/v1beta/openai", "key_env": "GEMINI_API_KEY"},
}


@dataclass(frozen=True)
class ModelServer:
    """The endpoint of a provider, and the source of its API key.

    Attributes:
        name: The provider's name, as used in a model spec.
        url: The base URL, which may contain credentials.
        api: One of `API_NAMES`.
        key_env: The environment variable that contains the API key, or "".
        key_command: The command that prints the API key, or ().
        is_from_config: Whether the config file has a `[providers.NAME]` table for the server.
        has_default_url: Whether this is a built-in provider at its default URL.
    """

    name: str
    url: str
    api: str = "openai"
    key_env: str = ""
    key_command: tuple[str, ...] = ()
    is_from_config: bool = True
    has_default_url: bool = False

    @property
    def address(self) -> str:
        """The URL without its credentials and query, which is safe to store and display."""
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2].lower()}{parts.path}"

    @property
    def is_loopback(self) -> bool:
        """Whether the server is on this machine."""
        return is_local_address(self.url)

    @property
    def key_source(self) -> str:
        """The name of the setting or environment variable that provides the API key, or ""."""
        return f"`providers.{self.name}.key_command`" if self.key_command else self.key_env

    def load_api_key(self) -> str:
        """Return the key from `key_command` or `key_env`, or "" if the server needs none.

        There is no fallback to another provider's key.

        Raises:
            ModelFailure: `key_command` failed, or a required `key_env` is not set.
        """
        if self.key_command:
            return _run_key_command(self.key_command, self.key_source)
        api_key = os.environ.get(self.key_env, "").strip()
        if (
            self.key_env
            and not api_key
            and (self.is_from_config or (self.has_default_url and self.api != "ollama"))
        ):
            raise ModelFailure(
                f"{self.name} needs an API key.", f"Set {self.key_env}, or choose another model."
            )
        return api_key


def resolve_server(name: str, providers: ProviderTables) -> ModelServer | None:
    """Return the server of the provider `name`, from `providers` or else the built-in providers.

    The result is None for "local", "echo" and the providers that only LangChain supports.

    Raises:
        UsageError: The environment variable that overrides a built-in provider's URL is invalid.
    """
    if table := providers.get(name):
        key_env, command = table.get("key_env", ""), tuple(table.get("key_command", ()))
        api = table.get("api", "openai")
        return ModelServer(name, _normalize_base_url(table["url"], api), api, key_env, command)
    if name not in _BUILT_IN_PROVIDERS:
        return None
    api, default_url, *url_variables = _BUILT_IN_PROVIDERS[name]
    variable = next((candidate for candidate in url_variables if os.environ.get(candidate, "").strip()), "")
    try:
        url = _normalize_base_url(os.environ[variable], api) if variable else default_url
    except ValueError:
        raise UsageError(
            f"{variable} is not a valid server URL.", f"Use a URL such as {default_url}."
        ) from None
    return ModelServer(
        name, url, api, f"{name.upper()}_API_KEY", is_from_config=False, has_default_url=url == default_url
    )


def list_servers(providers: ProviderTables) -> list[ModelServer]:
    """Return the servers in `providers`, followed by the other built-in providers."""
    return [
        server for name in {**providers, **_BUILT_IN_PROVIDERS} if (server := resolve_server(name, providers))
    ]


def is_local_address(address: str) -> bool:
    """Return whether `address`, a URL or a result of `get_provider_address`, refers to this machine."""
    host = urlsplit(address).hostname or ""
    try:
        return ip_address(host).is_loopback or ip_address(host).is_unspecified
    except ValueError:
        return host == "localhost" or address == _EMBEDDED_ADDRESS


def get_provider_address(provider: str, providers: ProviderTables) -> str:
    """Return the current destination of the requests to `provider`: its URLs, or else a fixed label."""
    if provider == "local":
        return _EMBEDDED_ADDRESS
    if server := resolve_server(provider, providers):
        return server.address
    # LangChain's packages read their URLs from variables such as GROQ_API_BASE and AZURE_OPENAI_ENDPOINT.
    pattern = re.compile(rf"{re.escape(provider.upper())}_\w*(BASE|URL|ENDPOINT|HOST)")
    urls = (
        ModelServer(provider, url).address
        for name, url in sorted(os.environ.items())
        if pattern.fullmatch(name)
    )
    return ", ".join(urls) or "its usual address"


def describe_server(spec: str, providers: ProviderTables) -> dict[str, str] | None:
    """Return the `provider` and `address` that the model `spec` sends to, as a thread records them."""
    provider = spec.partition(":")[0]
    return (
        None
        if provider == "echo"
        else {"provider": provider, "address": get_provider_address(provider, providers)}
    )


def is_same_server(first: Mapping[str, str], second: Mapping[str, str]) -> bool:
    """Return whether two results of `describe_server` match. A non-URL address needs the same provider."""
    is_url = "://" in first["address"]
    return first["address"] == second["address"] and (is_url or first["provider"] == second["provider"])


def _normalize_base_url(url: str, api: str) -> str:
    """Return the base URL for the client of `api`: `url` without the path that the client appends.

    Raises:
        ValueError: `url` is not an HTTP or HTTPS URL with a host.
    """
    url = url.strip()
    if "://" not in url and api == "ollama":  # OLLAMA_HOST may be a bare host, or only a port
        parts = urlsplit(f"http://{'127.0.0.1' * url.startswith(':')}{url}")
        url = parts._replace(netloc=parts.netloc if parts.port else f"{parts.netloc}:11434").geturl()
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(url)
    client_suffix_pattern = {"anthropic": "/v1(/messages)?", "ollama": "/v1|/api(/chat)?"}.get(
        api, "/chat/completions|/responses"
    )
    return parts._replace(path=re.sub(f"({client_suffix_pattern})$", "", parts.path.rstrip("/"))).geturl()


@cache
def _run_key_command(command: tuple[str, ...], key_source: str) -> str:
    """Run `command` and return the first line of its output, because `pass` prints notes on later lines."""
    try:
        result = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8-sig",
            errors="replace",
            timeout=KEY_COMMAND_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ModelFailure(
            f"{key_source} failed to run: {describe_exception(error)}.", "Check the command."
        ) from None
    api_key = result.stdout.strip().partition("\n")[0].strip()
    if result.returncode or not api_key:
        problem = f"exited with {result.returncode}" if result.returncode else "printed no key"
        raise ModelFailure(
            f"{key_source} {problem}. {truncate_to_line(result.stderr, 200)}".strip(),
            "Run the command in a shell to diagnose it.",
        )
    return api_key
