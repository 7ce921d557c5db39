"""Starting and stopping the child process that serves the local model."""

import json
import secrets
import subprocess
import sys
from contextlib import suppress

from chatagent.errors import ModelFailure
from chatagent.events import Listener, Progress
from chatagent.models.specs import find_local_model
from chatagent.system.directories import get_cache_directory

DEFAULT_CONTEXT_SIZE = 8192


class LocalServer:
    """A llama.cpp server in a child process, which exits when this process does.

    It is a separate process because llama.cpp holds the GIL while it loads, and so that a download can be
    cancelled by killing it.

    Attributes:
        context_size: The requested context size in tokens and, after `start`, the actual size.
    """

    def __init__(self, model_name: str, context_size: int | None) -> None:
        self._model_name = model_name
        self.context_size = context_size or DEFAULT_CONTEXT_SIZE
        self._process: subprocess.Popen[str] | None = None
        self._is_ready = False

    @property
    def is_downloaded(self) -> bool:
        """Whether the model is an entry of `LOCAL_MODELS` whose GGUF file is in the cache."""
        local_model = find_local_model(self._model_name)
        return local_model is not None and local_model.path.exists()

    @property
    def is_small(self) -> bool:
        """Whether the model is an entry of `LOCAL_MODELS`, all of which are small."""
        return find_local_model(self._model_name) is not None

    @property
    def is_running(self) -> bool:
        """Whether the child process is alive and has loaded the model."""
        return self._is_ready and self._process is not None and self._process.poll() is None

    def start(self, listener: Listener) -> tuple[str, str]:
        """Start the child process, wait until it has loaded the model, and return its URL and API key.

        `listener` receives the progress of the download, the conversion and the loading.

        Raises:
            ModelFailure: The child process reported an error or exited.
        """
        log_path = get_cache_directory() / "local-model.log"
        log_path.parent.mkdir(parents=True, exist_ok=True)
        with log_path.open("w") as log_file:
            # -P prevents importing a `chatagent` or `numpy` directory from the working directory.
            process = self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "chatagent.models.local"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log_file,
                text=True,
                start_new_session=True,  # only the parent receives Ctrl+C
            )
        assert process.stdin and process.stdout
        api_key = secrets.token_urlsafe()  # sent by pipe, because any user can read a command line
        print(
            json.dumps({"name": self._model_name, "context": self.context_size, "key": api_key}),
            file=process.stdin,
            flush=True,
        )

        with process.stdout:
            for report in map(json.loads, process.stdout):
                if "error" in report:
                    self.stop()
                    raise ModelFailure(report["error"], report["hint"])
                if "url" in report:
                    self.context_size, self._is_ready = report["context"], True
                    return f"{report['url']}/v1", api_key
                listener(Progress(**report))
        self.stop()
        raise ModelFailure(
            "The local model's process exited while loading.", f"It may be out of memory; see {log_path}."
        )

    def stop(self) -> None:
        """Kill the child process, if there is one, and delete the files of an unfinished download."""
        process, self._process, self._is_ready = self._process, None, False
        if process and process.stdin:
            process.kill()
            process.wait()
            with suppress(OSError):
                process.stdin.close()
            if (local_model := find_local_model(self._model_name)) and not self.is_downloaded:
                with suppress(OSError), local_model.lock_download_directory(timeout=0):
                    pass  # acquiring the lock deletes the download directory
