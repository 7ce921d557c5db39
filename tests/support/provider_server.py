"""A mock OpenAI, Anthropic, Ollama and SearXNG server on loopback, which validates requests as they do."""

import json
import math
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlparse

from tests.support import provider_rules, provider_streams
from tests.support.provider_rules import ApiError, get_blocks, get_messages, get_text
from tests.support.provider_streams import Reply

API_KEY = "sk-test-0123456789abcdef"
MODEL_SPECS = [
    "anthropic:claude-sonnet-5-6",
    "responses:gpt-5.4-mini",
    "openai:deepseek-reasoner",
    "openai:gemini-3-pro",
    "openai:mistral-small",
    "openai:router",
    "ollama:text-thinker",
]
_API_BY_PATH = {
    "/v1/chat/completions": "openai",
    "/v1/responses": "responses",
    "/v1/messages": "anthropic",
    "/api/chat": "ollama",
}
_OVERFLOW_MESSAGE_BY_API = {
    "openai": "This model's maximum context length is {context} tokens. You requested {size}.",
    "responses": "Your input exceeds the context window of this model.",
    "anthropic": "prompt is too long: {size} tokens > {context} maximum",
    "ollama": "the input length exceeds the context length",
}


class ProviderServer(ThreadingHTTPServer):
    """A mock server that replies "re: PROMPT" by default. The model name selects the provider to emulate.

    Attributes:
        script: The responses to the next valid requests, one entry each. An entry is an HTTP status code, an
            `ApiError`, a list of text chunks, a `Reply`, None for the default reply, or a failure after the
            first text chunk: "break" drops the connection, "hang" blocks until the client disconnects, and
            "stop early" ends the HTTP body without the API's final events.
        script_by_model: A script per model name, which takes precedence over `script`.
        transform_prompt: A function that transforms the prompt before the server echoes it.
        request_barrier: An optional barrier that each valid request waits on.
        context_size: The maximum request size in tokens, where each character is one token.
        delay: The seconds between stream events, and before a search response.
        requests: The JSON body of each chat request.
        arrival_times: The `time.monotonic()` at which each chat request arrived.
        validation_errors: The error message for each request that failed validation.
        issued_reasoning: What later requests must send back. It maps a DeepSeek tool call ID to its reasoning
            text, and a Responses reasoning item ID to the ID of the following item.
        client_disconnected: Set when the client closes the connection of a "hang" response.
        environment: The environment variables that direct each provider's client to this server.
    """

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _ProviderRequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.arrival_times, self.script, self.search_queries = [], [], [], []
        self.supports_tools, self.search_status, self.delay = True, 200, 0
        self.key, self.models, self.headers, self.validation_errors, self.issued_reasoning = (
            API_KEY,
            ["mock"],
            [],
            [],
            {},
        )
        self.script_by_model, self.request_barrier = {}, None
        self.context_size = math.inf
        self.transform_prompt = lambda text: text
        self.client_disconnected = threading.Event()
        self.environment = {
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "OPENAI_API_KEY": API_KEY,
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_API_KEY": API_KEY,
            "OLLAMA_HOST": self.url,
        }

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def get_sent_texts(self):
        """Return the text of each message in the last request."""
        return [get_text(message) for message in get_messages(self.requests[-1])]


class _ProviderRequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        url = urlparse(self.path)
        if url.path in ("/v1/models", "/api/tags"):
            self.server.headers.append(self.headers)
            if url.path == "/api/tags":
                return self._send_json(200, {"models": [{"name": name} for name in self.server.models]})
            model_list = {"object": "list", "data": [{"id": name} for name in self.server.models]}
            return self._send_json(
                *(200, model_list) if self._get_api_key() == self.server.key else (401, {})
            )
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        self.server.search_queries.append(query)
        time.sleep(self.server.delay)
        # SearXNG responds with HTTP 403 to a format that is not enabled in its settings.
        status = (
            404
            if url.path != "/search"
            else 403
            if query.get("format") != "json"
            else self.server.search_status
        )
        results = [
            {"url": f"https://example.org/{index}", "title": f"Page {index}", "content": query["q"]}
            for index in range(9)
        ]
        return self._send_json(status, {"query": query["q"], "results": results, "unresponsive_engines": []})

    def do_POST(self):
        server, path = self.server, urlparse(self.path).path
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.headers.append(self.headers)
        if path == "/api/show":
            capabilities = (
                ["tools"]
                + ["thinking"] * ("think" in request["model"])
                + ["vision"] * ("text" not in request["model"])
            )
            return self._send_json(200, {"capabilities": ["completion", *capabilities]})
        server.arrival_times.append(time.monotonic())
        server.requests.append(request)
        api = _API_BY_PATH[path]
        try:
            self._validate_request(api, request)
        except ApiError as error:
            server.validation_errors.append(error.args[1])
            return self._send_api_error(api, request, *error.args)
        if server.request_barrier:
            server.request_barrier.wait()
        script = server.script_by_model.get(request["model"]) or server.script
        script_entry = script.pop(0) if script else None
        if isinstance(script_entry, int | ApiError):
            return self._send_api_error(
                api,
                request,
                *getattr(script_entry, "args", (script_entry, f"scripted failure {script_entry}")),
            )
        last_message = get_messages(request)[-1]
        if api == "anthropic" and any(block["type"] == "tool_result" for block in get_blocks(last_message)):
            # Anthropic requests merge all tool results and any following prompt into one message.
            last_message = {"content": get_blocks(last_message)[-1:]}
        prompt = server.transform_prompt(get_text(last_message).rpartition("</context>\n\n")[2])
        if isinstance(script_entry, list | Reply):
            reply = Reply(script_entry) if isinstance(script_entry, list) else script_entry
        elif prompt.startswith("CALL ") and request.get("tools") and not script_entry:
            # Mistral accepts only 9-character alphanumeric tool call IDs.
            call_id_format = "{:06}{:03}" if "mistral" in request["model"] else "call_{}_{}"
            request_count = len(server.requests)
            calls = [
                (call_id_format.format(request_count, index), *call)
                for index, call in enumerate(json.loads(prompt[5:]))
            ]
            reply = Reply(calls=calls, reasoning=f"hmm {request_count}")
        else:
            reply = Reply(["re: ", prompt])
        self.send_response(200)
        self.send_header("Content-Type", "application/x-ndjson" if api == "ollama" else "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        stream_reply = getattr(provider_streams, f"stream_{api}_reply")
        with suppress(OSError):
            self._send_events(stream_reply(request, reply, server.issued_reasoning), script_entry)
        return None

    def _send_api_error(self, api, request, status, text, fields=None):
        body = {"type": "error", "error": text if api == "ollama" else {"message": text, **(fields or {})}}
        self._send_json(status, [body] if "gemini" in request["model"] else body)

    def _send_events(self, events, script_entry):
        start_time = time.monotonic()
        for index, event in enumerate(events):
            time.sleep(max(0, start_time + index * self.server.delay - time.monotonic()))
            self.wfile.write(b"%x\r\n%s\r\n" % (len(event.encode()), event.encode()))
            if script_entry in ("break", "hang", "stop early") and "re: " in event:
                self.close_connection = True
                if script_entry == "hang":
                    self.rfile.read(1)
                    self.server.client_disconnected.set()
                if script_entry != "stop early":
                    return
                break
        self.wfile.write(b"0\r\n\r\n")

    def _validate_request(self, api, request):
        server = self.server
        if api != "ollama" and self._get_api_key() != server.key:
            raise ApiError(401, f"Incorrect API key provided: {self._get_api_key()}")
        if request.get("tools") and not server.supports_tools:
            raise ApiError(400, f"{request['model']} does not support tools")
        getattr(provider_rules, f"validate_{api}_request")(request, server.issued_reasoning)
        if (size := sum(len(get_text(message)) for message in get_messages(request))) > server.context_size:
            raise ApiError(400, _OVERFLOW_MESSAGE_BY_API[api].format(size=size, context=server.context_size))

    def _get_api_key(self):
        return self.headers.get("x-api-key") or self.headers.get("Authorization", "").removeprefix("Bearer ")

    def _send_json(self, status, value):
        body = json.dumps(value).encode()
        with suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            self.wfile.write(body)
