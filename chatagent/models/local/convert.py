"""Converting SmolLM2's safetensors weights to a GGUF file, one tensor at a time and without PyTorch."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

# ChatML, like the publisher's template. That template omits tools, so this one adds them in the format that
# the model was fine-tuned on.
CHAT_TEMPLATE = """\
{{- '<|im_start|>system\\n' }}
{%- if messages[0].role == 'system' %}{{ messages[0].content }}
{%- else %}{{ 'You are a helpful assistant.' }}{% endif %}
{%- if tools %}
{{- '\\nCall a tool only if the request needs one. Tools:\\n<tools>' }}
{{- tools | map(attribute='function') | list | tojson }}
{{- '</tools>\\nTo call one, write:\\n<tool_call>{"name": "NAME", "arguments": {...}}</tool_call>' }}
{%- endif %}
{{- '<|im_end|>\\n' }}
{%- for message in messages if message.role != 'system' %}
{%- if message.role == 'tool' %}
{{- '<|im_start|>user\\n<tool_response>' + message.content + '</tool_response>' }}
{%- else %}
{{- '<|im_start|>' + message.role + '\\n' + (message.content or '') }}
{%- for call in message.tool_calls or [] %}
{{- '<tool_call>{"name": "' + call.function.name + '", "arguments": ' }}
{{- call.function.arguments | tojson }}{{ '}</tool_call>' }}
{%- endfor %}
{%- endif %}
{{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""


def convert_to_gguf(
    source_directory: Path, output_path: Path, quantization: str, on_progress: Callable[[int, int], None]
) -> None:
    """Convert and quantize a model with BF16 weights.

    Args:
        source_directory: The directory with `config.json`, `tokenizer.json` and `model.safetensors`.
        output_path: The GGUF file, which is created atomically.
        quantization: The GGML type of the weight matrices, such as "Q4_0". Embeddings always use Q8_0.
        on_progress: Called with the number of converted tensors and their total number.
    """
    config = json.loads((source_directory / "config.json").read_bytes())
    temporary_path = source_directory / "unfinished.gguf"
    writer = gguf.GGUFWriter(temporary_path, "llama")
    _write_model_metadata(writer, config)
    _write_tokenizer_metadata(writer, config, json.loads((source_directory / "tokenizer.json").read_bytes()))

    tensor_name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    with (source_directory / "model.safetensors").open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        data_start = file.tell()
        for converted_count, (name, entry) in enumerate(header.items()):
            on_progress(converted_count, len(header))
            start, end = entry["data_offsets"]
            file.seek(data_start + start)
            # BF16 is the upper half of a float32.
            bf16_bits = np.frombuffer(file.read(end - start), np.uint16).astype(np.uint32)
            tensor = (bf16_bits << 16).view(np.float32).reshape(entry["shape"])
            if name.endswith("q_proj.weight"):
                tensor = _interleave_halves(tensor, config["num_attention_heads"])
            elif name.endswith("k_proj.weight"):
                tensor = _interleave_halves(tensor, config["num_key_value_heads"])
            quantization_type = gguf.GGMLQuantizationType[
                "F32" if tensor.ndim == 1 else "Q8_0" if "embed" in name else quantization
            ]
            writer.add_tensor(
                str(tensor_name_map.get_name(name, [".weight"])),
                gguf.quantize(tensor, quantization_type),
                raw_dtype=quantization_type,
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    temporary_path.replace(output_path)


def _interleave_halves(weights: NDArray[np.float32], head_count: int) -> NDArray[np.float32]:
    """Reorder each attention head's rows from the RoPE layout of Transformers to that of llama.cpp.

    Transformers pairs the first half of a head's rows with the second half; llama.cpp pairs adjacent rows.
    """
    return weights.reshape(head_count, 2, -1, weights.shape[1]).transpose(0, 2, 1, 3).reshape(weights.shape)


def _write_model_metadata(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def _write_tokenizer_metadata(
    writer: gguf.GGUFWriter, config: dict[str, Any], tokenizer: dict[str, Any]
) -> None:
    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special_tokens = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special_tokens else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges(
        [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(CHAT_TEMPLATE)
