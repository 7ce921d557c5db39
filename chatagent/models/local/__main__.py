"""The local model's child process: it downloads and converts the model if needed, and serves it on loopback.

It reads one JSON line of options (`name`, `context`, `key`) from standard input, and exits when standard
input closes. It writes JSON lines to standard output: progress (`label`, `done`, `total`), and then either
`url` and `context`, or `error` and `hint`.
"""

import json
import os
import shutil
import sys
import threading
import time
import urllib.request
from importlib import import_module
from pathlib import Path
from typing import Any

lazy from huggingface_hub import hf_hub_download
lazy from huggingface_hub.utils.tqdm import tqdm

from chatagent.errors import ChatError, describe_exception
from chatagent.models.specs import LocalModel, find_local_model
lazy from chatagent.models.local.convert import convert_to_gguf

# Reports use a duplicate of standard output. `main` redirects the original, which libraries print to.
_report_stream = os.fdopen(os.dup(1), "w", buffering=1)


def send_report(**fields: Any) -> None:
    """Send `fields` to the parent process as one JSON line."""
    print(json.dumps(fields), file=_report_stream)


def main() -> None:
    """Start the server, report its URL or the error, and run until the parent closes standard input."""
    os.dup2(2, 1)
    options = json.loads(sys.stdin.readline())
    try:
        # On Windows, importing numpy hangs while another thread is reading a piped standard input.
        import_module("numpy")
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        runtime = _import_runtime()
        path = _resolve_model_file(options["name"])
        send_report(label="Loading the model")
        server = _start_server(runtime, path, options["context"], options["key"])
        send_report(
            url=server.listening_address,
            context=_fetch_context_size(server.listening_address, options["key"]),
        )
    except ChatError as error:
        send_report(error=error.cause, hint=error.hint)
    except Exception as error:
        send_report(
            error=f"The local model cannot start: {describe_exception(error)}.",
            hint="Check the file and the free disk space.",
        )
    threading.Event().wait()


def _exit_with_parent() -> None:
    """Exit the process when standard input closes, as it does when the parent exits."""
    sys.stdin.read()
    os._exit(0)


def _import_runtime() -> Any:
    """Import xllamacpp. Raises `ChatError` if it or libgomp is not installed."""
    try:
        import xllamacpp
    except ImportError as error:
        if "libgomp" in str(error):
            raise ChatError(
                "The local model needs libgomp.so.1.", "Install libgomp1 (Debian) or libgomp."
            ) from None
        if error.name == "xllamacpp":
            hint = "Choose another model, such as one on Ollama, or build it: pip install xllamacpp"
            raise ChatError("The local model needs xllamacpp, which is not installed here.", hint) from None
        raise
    return xllamacpp


def _resolve_model_file(name: str) -> Path:
    """Return the GGUF file for `name`: an entry of `LOCAL_MODELS`, a path, or a file on Hugging Face."""
    if local_model := find_local_model(name):
        return local_model.path if local_model.path.exists() else _prepare_model(local_model)
    if (path := Path(name).expanduser()).is_file():
        return path
    owner, repository, filename = name.split("/", 2)
    return _download_file(f"{owner}/{repository}", filename)


def _prepare_model(model: LocalModel) -> Path:
    """Download `model` and convert it to GGUF, unless another process has done so, and return its path."""
    model.path.parent.mkdir(parents=True, exist_ok=True)
    send_report(label=f"Preparing {model.repository}")
    with model.lock_download_directory() as download_directory:
        if not model.path.exists():
            if (free_gb := shutil.disk_usage(model.path.parent).free / 1e9) < (
                required_gb := model.download_gb * 1.6
            ):
                raise ChatError(
                    f"The model needs {required_gb:.1f} GB in {model.path.parent}, "
                    f"which has {free_gb:.1f} GB free."
                )
            for filename in ("config.json", "tokenizer.json", "model.safetensors"):
                _download_file(
                    model.repository, filename, revision=model.revision, local_dir=download_directory
                )
            convert_to_gguf(
                download_directory,
                model.path,
                model.quantization,
                lambda done, total: send_report(label="Converting", done=done, total=total),
            )
    return model.path


def _download_file(repository: str, filename: str, **options: Any) -> Path:
    """Download a file from Hugging Face with progress reports. `options` are passed to `hf_hub_download`."""

    class ProgressReporter(tqdm):
        received_bytes, last_report_time = 0, 0.0

        def update(self, n: float | None = 1) -> None:
            self.received_bytes += int(n or 0)
            if time.monotonic() - self.last_report_time > 0.2 and (self.total or 0) > 10**7:
                self.last_report_time = time.monotonic()
                send_report(
                    label=f"Downloading {repository.partition('/')[2]}",
                    done=self.received_bytes,
                    total=self.total,
                )

        # If these methods exist, a Xet transfer creates no second progress bar with a different byte count.
        def update_transfer(self, n: int) -> None: ...
        def set_transfer_postfix_str(self, text: str, refresh: bool = True) -> None: ...

    try:
        return Path(hf_hub_download(repository, filename, tqdm_class=ProgressReporter, **options))
    except Exception as error:
        detail = describe_exception(error.__cause__ or error)[:200]
        cause = f"Cannot download {repository} from huggingface.co: {detail}."
        raise ChatError(cause, "Check the network, or choose local:FILE.gguf or another model.") from error


def _start_server(runtime: Any, path: Path, context_size: int, api_key: str) -> Any:
    """Start a llama.cpp server for the GGUF file `path`, on a free loopback port."""
    params = runtime.CommonParams()
    params.model.path = str(path)
    params.n_ctx, params.n_parallel = context_size, 1
    # Disable KV cache shifting: it would reuse state that was computed from text that has since been trimmed,
    # edited or forgotten.
    params.n_cache_reuse = 0
    params.cache_ram_mib = 0
    params.n_batch = params.n_ubatch = 128  # cache warming can be cancelled only between batches
    # On a CPU, flash attention halves the generation speed at a context of 1,500 tokens.
    if sys.platform != "darwin":
        params.flash_attn_type = runtime.llama_flash_attn_type.LLAMA_FLASH_ATTN_TYPE_DISABLED
    params.n_predict = 2048  # small models can repeat themselves endlessly
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Reserve a core for the UI: llama.cpp's threads busy-wait, and slow down severely if one shares its core.
    params.cpuparams.n_threads = max(1, min(core_count - 1, 8))
    params.cpuparams_batch.n_threads = max(1, min(core_count, 16))
    params.hostnames, params.port, params.api_keys = ["127.0.0.1"], 0, [api_key]
    params.ui = params.endpoint_slots = params.warmup = False
    return runtime.Server(params)


def _fetch_context_size(url: str, api_key: str) -> int:
    """Return the server's actual context size, which llama.cpp caps at the model's training length."""
    request = urllib.request.Request(f"{url}/props", headers={"Authorization": f"Bearer {api_key}"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return int(json.load(response)["default_generation_settings"]["n_ctx"])


if __name__ == "__main__":
    main()
