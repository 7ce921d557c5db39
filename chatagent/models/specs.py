"""Parsing model specs (`provider:name`), and the catalog of local models. This module has no slow imports."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

lazy from filelock import FileLock

from chatagent.config.settings import Config
from chatagent.errors import UsageError
from chatagent.system.directories import get_cache_directory

SPEC_HINT = "Use local, echo, or provider:name as in openai:gpt-5.4-mini or ollama:qwen3."


class LocalModel(NamedTuple):
    """A model that chatagent downloads from Hugging Face and converts to GGUF.

    Attributes:
        repository: The Hugging Face repository.
        revision: The pinned commit.
        quantization: The GGML type that the weights are converted to.
        download_gb: The size of the download in gigabytes.
        description: A short remark for the list of models.
    """

    repository: str
    revision: str
    quantization: str
    download_gb: float
    description: str

    @property
    def path(self) -> Path:
        """The path of the converted GGUF file in the cache, which may not exist."""
        name = self.repository.partition("/")[2]
        return get_cache_directory() / "models" / f"{name}-{self.revision[:8]}-{self.quantization}.gguf"

    @contextmanager
    def lock_download_directory(self, timeout: float = -1) -> Iterator[Path]:
        """Lock and yield an empty directory for the download, and delete it on exit.

        Raises:
            TimeoutError: Another process held the lock for `timeout` seconds. A negative `timeout` waits
                indefinitely.
        """
        directory = self.path.with_suffix(".download")
        with FileLock(self.path.with_suffix(".lock"), timeout=timeout):
            shutil.rmtree(directory, ignore_errors=True)  # left by a killed download
            directory.mkdir()
            try:
                yield directory
            finally:
                shutil.rmtree(directory, ignore_errors=True)


LOCAL_MODELS = {
    "1.7b": LocalModel(
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "31b70e2e869a7173562077fd711b654946d38674",
        "Q4_0",
        3.4,
        "the default",
    ),
    "360m": LocalModel(
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        "a10cc1512eabd3dde888204e902eca88bddb4951",
        "Q8_0",
        0.7,
        "often inaccurate",
    ),
    "135m": LocalModel(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "12fd25f77366fa6b3b4b768ec3050bf629380bac",
        "Q8_0",
        0.3,
        "for tests",
    ),
}


def find_local_model(name: str) -> LocalModel | None:
    """Return the entry of `LOCAL_MODELS` for `name`, or None.

    `name` is a size ("135m"), a model name ("SmolLM2-135M"), a repository, or "" for the default model.
    """
    short_name = (
        name.lower().removeprefix("huggingfacetb/").removeprefix("smollm2-").removesuffix("-instruct")
    )
    return LOCAL_MODELS.get(short_name or "1.7b")


def split_spec(spec: str) -> tuple[str, str]:
    """Return the provider and the model name in `spec`.

    Raises:
        UsageError: `spec` is malformed, or names a local model or file that does not exist.
    """
    provider, _, name = spec.partition(":")
    if provider == "local":
        is_hub_file = name.count("/") >= 2 and not name.startswith(("/", ".", "~"))
        if name.endswith(".gguf") and not is_hub_file and not Path(name).expanduser().is_file():
            raise UsageError(
                f"There is no file {name}.", "Specify a path, or OWNER/REPOSITORY/FILE.gguf on Hugging Face."
            )
        if not name.endswith(".gguf") and not find_local_model(name):
            raise UsageError(
                f"There is no local model {name!r}.", f"Use {', '.join(LOCAL_MODELS)} or a .gguf file."
            )
    elif spec != "echo" and not (provider and name):
        raise UsageError(f"{spec!r} is not a valid model spec.", SPEC_HINT)
    return provider, name


def make_spec_absolute(spec: str) -> str:
    """Validate `spec` as `split_spec` does, and return it with any local GGUF path made absolute."""
    provider, name = split_spec(spec)
    is_file = provider == "local" and name.endswith(".gguf") and Path(name).expanduser().is_file()
    return f"local:{Path(name).expanduser().resolve()}" if is_file else spec


def get_model_name(chat_model: Any) -> str:
    """Return the name that serves as the spec of a LangChain `chat_model` instance."""
    return str(
        getattr(chat_model, "model_name", None) or getattr(chat_model, "model", None) or chat_model.get_name()
    )


def overuses_tools(spec: str) -> bool:
    """Return whether `spec` is a model that calls any offered tool, even in reply to a greeting."""
    return spec.partition(":")[0] == "local" or bool(re.search(r"llama-?3\.[12]", spec, re.IGNORECASE))


def should_offer_tools(config: Config, spec: str) -> bool:
    """Return whether the model `spec` is offered tools under `config`."""
    if config.tools is not None:
        return config.tools
    return bool(config.workspace or config.mcp) or not overuses_tools(spec)


def format_model_label(spec: str | None) -> str:
    """Return the display name of the model `spec`. None means the local model."""
    return "echo (no real model)" if spec == "echo" else spec or "local"
