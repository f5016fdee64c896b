"""Runs real `transformers serve` and `llama-server` processes on loopback, with a pretrained model."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx2
import tenacity
from huggingface_hub import snapshot_download

from deploy.processes import find_free_address
from tests.support.stack import MODEL, ROOT, require_dependency

OFFLINE_ENV = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
START_TIMEOUT_SECONDS = 180


@contextmanager
def run_transformers_server(directory, model=MODEL, **generation_config):
    """Serve `model` with `generation_config` as overrides. Yields the target arguments of `markprobe audit`."""
    model_directory = directory / "model"
    model_directory.mkdir()
    for model_file in _download_model(model).glob("*.*"):
        if model_file.name == "generation_config.json":
            (model_directory / model_file.name).write_text(
                json.dumps(json.loads(model_file.read_text()) | generation_config)
            )
        else:
            (model_directory / model_file.name).symlink_to(model_file.resolve())
    executable = Path(sys.executable).with_name("transformers")
    options = ["--device", "cpu", "--dtype", "float32", "--default-seed", 1]
    with _run_http_server(directory, executable, "serve", model_directory, *options) as base_url:
        yield f"openai/{model_directory}", "--base-url", base_url


@contextmanager
def run_llama_server(directory, model=MODEL):
    """Serve `model` with llama.cpp's default sampling. Yields the target arguments of `markprobe audit`."""
    executable = shutil.which("llama-server") or _install_llama_server()
    _convert_to_gguf(_download_model(model), gguf_file := directory / "model.gguf")
    options = ["-m", gguf_file, "--threads", os.environ.get("OMP_NUM_THREADS", "-1"), "--offline", "--no-webui"]
    with _run_http_server(directory, executable, *options) as base_url:
        yield "openai/model", "--base-url", base_url


def _install_llama_server():
    install_prefix = ROOT / ".local" / "llama.cpp"
    executable = install_prefix / "bin" / "llama-server"
    if not executable.exists():
        require_dependency(shutil.which("micromamba"), "neither llama-server nor micromamba is on PATH")
        options = ["--quiet", "--yes", "--prefix", install_prefix, "--channel", "conda-forge"]
        subprocess.run(["micromamba", "create", *options, "llama.cpp=*=cpu*"], check=True)
    return executable


def _download_model(model):
    return Path(
        snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*")
    )


@contextmanager
def _run_http_server(log_directory, *command):
    """Run `command` on an ephemeral port, and yield its base URL once /health responds."""
    host, port = find_free_address().split(":")
    command = [*map(str, command), "--host", host, "--port", port]
    log_file = log_directory / "server.log"
    with (
        log_file.open("w") as log_stream,
        subprocess.Popen(command, env=os.environ | OFFLINE_ENV, stdout=log_stream, stderr=log_stream) as server,
    ):
        try:
            for attempt in tenacity.Retrying(
                retry=tenacity.retry_if_exception_type(httpx2.HTTPError),
                wait=tenacity.wait_fixed(0.2),
                stop=tenacity.stop_after_delay(START_TIMEOUT_SECONDS),
            ):
                with attempt:
                    assert server.poll() is None, log_file.read_text()
                    httpx2.get(f"http://{host}:{port}/health", trust_env=False).raise_for_status()
            yield f"http://{host}:{port}/v1"
        finally:
            server.terminate()


def _convert_to_gguf(model_directory, output_file):
    """Write the SmolLM2 checkpoint in `model_directory` to `output_file` as GGUF, with Q8_0 weight matrices."""
    import gguf
    from safetensors.torch import load_file

    config, tokenizer, tokenizer_config = (
        json.loads((model_directory / f"{name}.json").read_text())
        for name in ("config", "tokenizer", "tokenizer_config")
    )
    head_counts = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(output_file, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(head_counts["q_proj"])
    writer.add_head_count_kv(head_counts["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    vocabulary, special_tokens = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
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
    writer.add_chat_template(tokenizer_config["chat_template"])

    tensor_name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(model_directory / "model.safetensors").items():
        array, quantization_type = tensor.float().numpy(), None
        # Rotary embeddings pair adjacent dimensions in llama.cpp, but i with i + head_dim / 2 in transformers.
        if head_count := head_counts.get(name.split(".")[-2]):
            array = array.reshape(head_count, 2, -1, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        if array.ndim == 2:
            array = gguf.quantize(array, quantization_type := gguf.GGMLQuantizationType.Q8_0)
        writer.add_tensor(tensor_name_map.get_name(name, try_suffixes=(".weight",)), array, raw_dtype=quantization_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
