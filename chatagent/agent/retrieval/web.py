"""Web retrieval through a SearXNG server's JSON search API."""

import json

lazy import httpx2

from chatagent.agent.retrieval.source import (
    MAX_PASSAGE_CHARACTERS,
    MAX_PASSAGES_PER_SOURCE,
    RetrievalQuery,
    RetrievalResult,
)
from chatagent.errors import ChatError

_MAX_QUERY_CHARACTERS = 400
_MAX_RESPONSE_BYTES = 5_000_000


class WebSource:
    """A retrieval source that queries the SearXNG server at `url`."""

    name = "web"
    timeout: float | None = 8

    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/").removesuffix("/search") + "/search"

    async def search(self, query: RetrievalQuery) -> list[RetrievalResult]:
        """Return the URL, title and snippet of the top results for `query`.

        Raises:
            ChatError: The response has an error status, is too large, or is not SearXNG's JSON.
        """
        # SearXNG parses a word with one of these prefixes as an operator: `!!g` redirects to another site.
        words = [word.lstrip("!:<") for word in query.text[:_MAX_QUERY_CHARACTERS].split()]
        parameters = {"q": " ".join(filter(None, words)), "format": "json"}
        body = bytearray()
        async with (
            httpx2.AsyncClient(timeout=None) as client,
            client.stream("GET", self._url, params=parameters) as response,
        ):
            if response.status_code == 403:
                raise ChatError(
                    "SearXNG refused the request (HTTP 403).", "Add json to search.formats in its settings."
                )
            if response.status_code != 200:
                raise ChatError(f"SearXNG answered HTTP {response.status_code}.")
            async for chunk in response.aiter_bytes():
                if len(body := body + chunk) > _MAX_RESPONSE_BYTES:
                    raise ChatError(
                        "The answer is over 5 MB.", "Check that the `web` setting names a SearXNG server."
                    )
        try:
            results = [result for result in json.loads(body)["results"] if result.get("url")]
        except ValueError, KeyError, TypeError, AttributeError:
            raise ChatError("The answer is not SearXNG's JSON.", "Check the `web` setting.") from None
        return [
            RetrievalResult(
                str(result["url"])[:300],
                f"{result.get('title') or ''}\n{result.get('content') or ''}".strip()[
                    :MAX_PASSAGE_CHARACTERS
                ],
            )
            for result in results[:MAX_PASSAGES_PER_SOURCE]
        ]
