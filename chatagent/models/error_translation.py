"""Translating a provider's exception into a `ModelFailure` with a cause and a hint."""

import os
import re
from collections.abc import Iterator

from langchain_core import exceptions

from chatagent.errors import ModelFailure, describe_exception
from chatagent.models.servers import ModelServer
from chatagent.system.secrets import is_secret_name
from chatagent.text import truncate_to_line

_REPLAY_HINT = "Your message is saved: replay to try again."
# Matched by name, because the providers' HTTP libraries share these class names but no base class.
_CONNECTION_ERROR_NAMES = {"ConnectError", "ConnectTimeout", "ConnectionError", "ModelConnectionError"}
_STREAM_ERROR_NAMES = {"RemoteProtocolError", "ReadError", "IncompleteStreamError"}


def translate_error(
    error: Exception, spec: str, server: ModelServer | None = None, api_key: str = ""
) -> ModelFailure:
    """Return the `ModelFailure` for an `error` from the model `spec`, with API keys masked."""
    status, is_ollama = getattr(error, "status_code", None), server is not None and server.api == "ollama"
    class_names = {
        error_class.__name__ for cause in _iter_causes(error) for error_class in type(cause).__mro__
    }
    detail = format_error_detail(error, api_key)
    if status == 402 or "insufficient_quota" in f"{error} {getattr(error, 'body', '')}":
        cause, hint = (
            f"The account for {spec} is out of credit",
            f"Add credit, or choose another model. {_REPLAY_HINT}",
        )
    elif status in (401, 403):
        cause, hint = (
            f"{spec} refused the API key (HTTP {status})",
            f"{_build_api_key_hint(server)} {_REPLAY_HINT}",
        )
    elif status == 429:
        cause, hint = f"{spec} is rate-limited (HTTP 429)", f"Wait a moment. {_REPLAY_HINT}"
    elif status == 404:
        cause = f"The server cannot find {spec} (HTTP 404)"
        pull_hint = f"Run: ollama pull {spec.partition(':')[2]}"
        hint = (
            pull_hint
            if is_ollama
            else "Check the server's address and the model's name, which `models` lists."
        )
    elif class_names & _STREAM_ERROR_NAMES:
        cause, hint = f"The stream from {spec} ended prematurely", _REPLAY_HINT
    elif class_names & _CONNECTION_ERROR_NAMES:
        connection_hint = "Is `ollama serve` running?" if is_ollama else "Check the network and the server."
        cause, hint = (
            f"Cannot connect to {server.address if server else spec}",
            f"{connection_hint} {_REPLAY_HINT}",
        )
    else:
        cause, hint = (
            f"{spec} failed" + (f" (HTTP {status})" if status and status > 200 else ""),
            _REPLAY_HINT,
        )
    return ModelFailure(f"{cause}: {detail}.", hint)


def get_rejection_text(error: Exception) -> str:
    """Return the server's message if `error` may be a rejection of the request's content, or else "".

    HTTP 500 is included, because llama.cpp uses it for some rejections. An error in mid-stream counts as 200.
    """
    if isinstance(error, NotImplementedError):
        return "tools are not supported"
    if isinstance(error, exceptions.ContextOverflowError):
        return f"context length: {_extract_error_text(error)}"
    has_body = getattr(error, "body", None) is not None
    status = getattr(error, "status_code", 200 if has_body else None)
    return _extract_error_text(error) if status in (200, 400, 404, 413, 422, 500, 501) else ""


def format_error_detail(error: Exception, api_key: str) -> str:
    """Return the message of `error` on one line, with `api_key` and the environment's secrets masked."""
    text = _extract_error_text(error).replace(api_key, "<the key>") if api_key else _extract_error_text(error)
    return truncate_to_line(_mask_environment_secrets(text), 300).rstrip(".")


def _build_api_key_hint(server: ModelServer | None) -> str:
    if server and not server.key_source:
        return f"Add `key_env` or `key_command` to [providers.{server.name}]."
    return f"Check {server.key_source if server else 'the API key'}."


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _extract_error_text(error: Exception) -> str:
    """Return the message in the response body of `error`, or else the exception's own message."""
    if isinstance(error, exceptions.IncompleteStreamError):
        return "no finish reason was received"
    body = getattr(error, "body", None)
    body = body[0] if isinstance(body, list) and body else body  # Gemini wraps the error in a list
    body = body.get("error", body) if isinstance(body, dict) else body
    if isinstance(body, dict) and body.get("message"):
        # OpenRouter reports the upstream provider's message separately.
        upstream_error = (body.get("metadata") or {}).get("raw")
        return f"{body['message']}: {upstream_error}" if upstream_error else str(body["message"])
    return body if isinstance(body, str) and body else str(error) or describe_exception(error)


def _mask_environment_secrets(text: str) -> str:
    for name, value in os.environ.items():
        if len(value) >= 8 and (is_secret_name(name) or re.search("KEY|TOKEN|SECRET", name)):
            text = text.replace(value, f"<{name}>")
    return text
