"""The connection to one model: its server or child process, its API key and its LangChain chat model."""

import asyncio
import threading
from typing import Any

from langchain_core.language_models import BaseChatModel

from chatagent.events import Event, Listener, Progress, ignore_event
from chatagent.models import prices
from chatagent.models.capabilities import LOCAL_PROFILE, ModelCapabilities, infer_capabilities
from chatagent.models.local.server import LocalServer
from chatagent.models.providers import factory
from chatagent.models.providers.echo import EchoModel
from chatagent.models.servers import ModelServer, ProviderTables, resolve_server
from chatagent.models.specs import get_model_name, split_spec
lazy from chatagent.models.providers import llama_cpp, ollama

# Two threads that import one SDK concurrently can each see a partially initialized module.
_IMPORT_LOCK = threading.Lock()


class ModelConnection:
    """A lazily loaded model. The attributes from `context_size` onwards are final only after `load`.

    Attributes:
        spec: The model's spec or, for a LangChain chat model, its name.
        model_name: The spec without its provider.
        server: The model's server, or None for the local, echo and other LangChain models.
        context_size: The configured or declared context size in tokens, or None if it is unknown.
        api_key: The server's API key, or "".
        profile: LangChain's model profile.
        capabilities: The inferred capabilities, which `ModelClient` corrects after rejections.
        price_sources: The result of `list_price_sources` for this model.
    """

    def __init__(
        self, model: str | BaseChatModel, context_size: int | None, providers: ProviderTables
    ) -> None:
        self.spec = model if isinstance(model, str) else get_model_name(model)
        self._provider, self.model_name = split_spec(model) if isinstance(model, str) else ("", self.spec)
        self.server = resolve_server(self._provider, providers)
        self._local_server = LocalServer(self.model_name, context_size) if self._provider == "local" else None
        self.context_size = self._configured_context_size = context_size
        self.api_key = ""
        self.profile: dict[str, Any] = {}
        self.capabilities = ModelCapabilities()
        self.price_sources: list[dict[str, str]] = []
        self._chat_models: dict[str, BaseChatModel] = {}  # by API
        self._server_to_probe: ModelServer | None = None
        self._load_lock = threading.Lock()
        if not isinstance(model, str):
            self._set_chat_model(model, None)
        elif model == "echo":
            self._set_chat_model(EchoModel(), None)
        elif not (self.server or self._local_server):
            # Create it eagerly, to reject an unknown provider before anything is stored.
            self._set_chat_model(factory.create_langchain_model(model), None)

    @property
    def identity(self) -> tuple[str, str]:
        """The spec and the server's address, which together identify the model."""
        return self.spec, self.server.address if self.server else ""

    @property
    def is_local(self) -> bool:
        """Whether the model runs in chatagent's own child process."""
        return self._local_server is not None

    @property
    def is_small(self) -> bool:
        """Whether the model is one of the small models in `LOCAL_MODELS`."""
        return self._local_server is not None and self._local_server.is_small

    @property
    def is_local_server_running(self) -> bool:
        """Whether the model is local and ready for requests."""
        return self._local_server is not None and self._local_server.is_running and bool(self._chat_models)

    @property
    def needs_download(self) -> bool:
        """Whether loading may download the model: it is local, and not a cached entry of `LOCAL_MODELS`."""
        return self._local_server is not None and not self._local_server.is_downloaded

    def get_chat_model(self, api: str) -> BaseChatModel:
        """Return the LangChain chat model for `api`, creating it on first use. Call `load` first."""
        if api not in self._chat_models:  # a rejection selected another of the server's APIs
            assert self.server is not None
            self._chat_models[api] = factory.create_chat_model(
                self.server, api, self.model_name, self.api_key
            )
        return self._chat_models[api]

    async def load(self, listener: Listener = ignore_event) -> None:
        """Run `load_blocking` in a worker thread if needed, and fetch the profile of an Ollama model.

        Raises:
            ModelFailure: The API key is unavailable, or the local server cannot start.
        """
        if not self._chat_models or (self._local_server and not self._local_server.is_running):
            await self._load_in_thread(listener)
        if self.server and self.server.api == "ollama" and not self.profile:
            if profile := await ollama.fetch_profile(self.server, self.api_key, self.model_name):
                self.profile, self.capabilities = profile, infer_capabilities(self.spec, self.server, profile)
            # Ollama allocates memory for the requested size, and silently lowers a size above the model's
            # maximum.
            requested_size = self._configured_context_size or ollama.DEFAULT_CONTEXT_SIZE
            self.context_size = min(requested_size, self.profile.get("max_input_tokens") or requested_size)

    def load_blocking(self, listener: Listener = ignore_event) -> None:
        """Start the local server or load the API key, and create the chat model.

        This performs all slow initialization, but sends no request to the model's provider.
        """
        with self._load_lock:
            if self._local_server and not self._local_server.is_running:
                self._chat_models = {}
                url, self.api_key = self._local_server.start(listener)
                self._connect_to_server(ModelServer("local", url))
                self.context_size = self._local_server.context_size
            elif self.server and not self._chat_models:
                self.api_key = self.server.load_api_key()
                self._connect_to_server(self.server)

    async def ignores_tools(self) -> bool:
        """Probe whether a llama.cpp server ignores tools. Calls after the first return False.

        Call this only after a reply has identified the server as llama.cpp.
        """
        server, self._server_to_probe = self._server_to_probe, None
        return server is not None and await llama_cpp.ignores_tools(server, self.api_key, self.model_name)

    def close(self) -> None:
        """Stop the local server, if there is one."""
        if self._local_server is not None:
            self._local_server.stop()

    async def _load_in_thread(self, listener: Listener) -> None:
        """Run `load_blocking` in a worker thread. Cancellation stops the local server."""
        is_cancelled = False

        def forward_event(event: Event) -> None:
            if is_cancelled:  # cancelled before the child process existed
                return self.close()
            return listener(event)

        if self.is_local:
            listener(Progress("Starting the local model"))
        try:
            await asyncio.to_thread(self.load_blocking, forward_event)
        except asyncio.CancelledError:
            is_cancelled = True
            self.close()
            raise

    def _connect_to_server(self, server: ModelServer) -> None:
        """Create and set the chat model for the inferred API of `server`."""
        api, self._server_to_probe = infer_capabilities(self.spec, server, {}).api, server
        with _IMPORT_LOCK:
            chat_model = factory.create_chat_model(
                server, api, "local" if self._local_server else self.model_name, self.api_key
            )
        self._set_chat_model(chat_model, server)

    def _set_chat_model(self, chat_model: BaseChatModel, server: ModelServer | None) -> None:
        """Use `chat_model`, and derive the profile, capabilities, price sources and context size from it."""
        self.profile = dict(LOCAL_PROFILE if self._local_server else chat_model.profile or {})
        self.capabilities = infer_capabilities(self.spec, server, self.profile)
        self.price_sources = prices.list_price_sources(
            "" if self.spec == "echo" else self._provider, server, self.profile
        )
        self.context_size = (
            self.context_size or getattr(chat_model, "num_ctx", None) or self.profile.get("max_input_tokens")
        )
        self._chat_models = {self.capabilities.api: chat_model}
