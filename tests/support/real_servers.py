"""Running real llama.cpp and Ollama servers on loopback. `scripts/install-servers` installs them."""

import os
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import httpx2

from tests.support.paths import ROOT
from tests.support.processes import find_free_port, run_server, skip_missing_dependency

SERVERS_DIRECTORY = Path(os.environ.get("CHATAGENT_TEST_SERVERS") or ROOT / ".servers")
CHATML_MESSAGE_TEMPLATE = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
# SmolLM2's chat template, plus the role alternation check of Gemma's and Mistral's templates.
ALTERNATING_TEMPLATE = (
    "{% set turns = messages | rejectattr('role', 'eq', 'system') | list %}{% for m in turns %}"
    "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}"
    "{% endfor %}{% for m in messages %}" + CHATML_MESSAGE_TEMPLATE + "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# SmolLM2's chat template, with a generation prompt that opens a `<think>` block.
REASONING_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}"
)
OLLAMA_TEMPLATE = (
    "{{ range $i, $_ := .Messages }}<|im_start|>{{ .Role }}\n%s{{ .Content }}"
    "{{ if gt (len (slice $.Messages $i)) 1 }}<|im_end|>\n"
    '{{ else if ne .Role "assistant" }}<|im_end|>\n<|im_start|>assistant\n%s{{ end }}{{ end }}'
)
_OLLAMA_REASONING_TEMPLATE = "{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}"


def require_executable(relative_path):
    """Return the path of `relative_path` in `SERVERS_DIRECTORY`. Call `skip_missing_dependency` if absent."""
    if not (SERVERS_DIRECTORY / relative_path).exists():
        skip_missing_dependency(f"{Path(relative_path).name} is not installed: run scripts/install-servers")
    return SERVERS_DIRECTORY / relative_path


@contextmanager
def run_llama_cpp(model_path, template=ALTERNATING_TEMPLATE, context_size=1024):
    """Run llama-server with the GGUF file `model_path` and the chat `template`, and yield its URL."""
    port = find_free_port()
    options = (
        f"--host 127.0.0.1 --port {port} --offline -c {context_size} -np 1 -t 1 --jinja --no-warmup".split()
    )
    with run_server(
        [
            require_executable("llama.cpp/bin/llama-server"),
            "-m",
            model_path,
            *options,
            "--chat-template",
            template,
        ],
        port,
    ):
        _wait_until_loaded(url := f"http://127.0.0.1:{port}")
        yield url


@contextmanager
def run_ollama(model_path, home_directory):
    """Run Ollama with the models `smol` and `thinker`, both created from `model_path`, and yield its URL."""
    port, executable = find_free_port(), require_executable("ollama/bin/ollama")
    environment = os.environ | {
        "HOME": str(home_directory),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_NO_CLOUD": "1",
    }
    with run_server([executable, "serve"], port, env=environment):
        for name, template_parts in {
            "smol": ("", ""),
            "thinker": (_OLLAMA_REASONING_TEMPLATE, "<think>"),
        }.items():
            template = OLLAMA_TEMPLATE % template_parts
            modelfile = f'FROM {model_path}\nPARAMETER num_thread 1\nTEMPLATE """{template}"""\n'
            (home_directory / "Modelfile").write_text(modelfile)
            subprocess.run(
                [executable, "create", name],
                cwd=home_directory,
                env=environment,
                check=True,
                capture_output=True,
            )
        yield f"http://127.0.0.1:{port}"


def _wait_until_loaded(url):
    while httpx2.get(f"{url}/health", trust_env=False).status_code == 503:
        time.sleep(0.05)
