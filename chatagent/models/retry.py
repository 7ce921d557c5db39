"""Sending a streaming POST request, with the same retry policy as the providers' SDKs."""

from contextlib import suppress
from typing import Any

import httpx2
import tenacity

_RETRYABLE_STATUS_CODES = (408, 409, 429)  # and any 5xx
_MAX_RETRY_AFTER_SECONDS = 120
_backoff = tenacity.wait_exponential(0.5) + tenacity.wait_random(0, 0.1)


class ServerError(Exception):
    """An error response, with the same attributes as the SDKs' exceptions.

    Attributes:
        body: The response's parsed JSON, or else its text.
        status_code: The HTTP status, which is 200 for an error in mid-stream.
        retry_after: The delay in seconds that the server requested, or None.
    """

    def __init__(
        self, message: str, body: Any, status_code: int = 200, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.body, self.status_code, self.retry_after = body, status_code, retry_after


def _is_retryable(error: BaseException) -> bool:
    if isinstance(error, ServerError):
        is_transient = error.status_code in _RETRYABLE_STATUS_CODES or error.status_code >= 500
        return is_transient and (error.retry_after or 0) <= _MAX_RETRY_AFTER_SECONDS
    return isinstance(error, httpx2.NetworkError | httpx2.RemoteProtocolError | httpx2.ConnectTimeout)


def _get_retry_delay(state: tenacity.RetryCallState) -> float:
    """Return the delay in seconds that the server requested, or else an exponential backoff."""
    return getattr(state.outcome and state.outcome.exception(), "retry_after", None) or _backoff(state)


@tenacity.retry(
    retry=tenacity.retry_if_exception(_is_retryable),
    wait=_get_retry_delay,
    stop=tenacity.stop_after_attempt(3),
    reraise=True,
)
async def post_with_retries(client: httpx2.AsyncClient, url: str, body: Any) -> httpx2.Response:
    """POST `body` as JSON, in up to three attempts, and return the open response for the caller to close.

    Raises:
        ServerError: The server returned an error status.
        httpx2.HTTPError: The request could not be sent.
    """
    response = await client.send(client.build_request("POST", url, json=body), stream=True)
    if response.is_success:
        return response
    await response.aread()
    error_body: Any = response.text.strip()
    with suppress(ValueError):
        error_body = response.json()
    status = response.status_code
    raise ServerError(
        str(error_body or response.reason_phrase), error_body, status, _parse_retry_after(response.headers)
    )


def _parse_retry_after(headers: httpx2.Headers) -> float | None:
    for name, seconds_per_unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            return float(headers[name]) * seconds_per_unit
    return None
