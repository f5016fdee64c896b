"""Operation counts, batch sizes and precision of the GPU engine."""

from collections import Counter

import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode

from markprobe_probe.lab import devices
from markprobe_probe.lab.engines.base import ModelInput
from markprobe_probe.lab.engines.paged import PagedEngine
from markprobe_probe.lab.model import LabModel
from markprobe_probe.lab.requests import LogitsRequest, SamplingParams, TextRequest
from tests.support.random_models import build_llama_config, save_random_model

BYTES_PER_GIGABYTE = 10**9


class OperationCounter(TorchDispatchMode):
    """Counts tensor operations by name, including views."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.__name__] += 1
        return func(*args, **kwargs or {})


def make_logits_requests(request_count):
    return [
        LogitsRequest(prefix=f"{index} " + "the " * (index % 12), ending=" story:") for index in range(request_count)
    ]


def make_text_requests(request_count, max_tokens, **options):
    messages = [[{"role": "user", "content": f"{index} the story the story the"}] for index in range(request_count)]
    return [
        TextRequest(messages=messages[seed], max_tokens=max_tokens, noise=seed, **options)
        for seed in range(request_count)
    ]


def compute_relative_error(actual, expected):
    return float((actual.float() - expected).norm() / expected.norm())


def test_140_logit_vectors_take_at_most_1_3_times_the_operations_of_a_transformers_batch(tmp_path, device):
    layer_count = 30
    reference_model = save_random_model(tmp_path, "tiny", device, num_hidden_layers=layer_count)
    lab_model, requests = LabModel(str(tmp_path), "bfloat16"), make_logits_requests(140)
    lab_model.load_weights()
    token_rows = [
        torch.tensor(lab_model.codec.encode_context(request.prefix, request.ending).tokens) for request in requests
    ]
    input_ids = pad_sequence(token_rows, batch_first=True, padding_value=0, padding_side="left").to(device)

    with torch.inference_mode(), OperationCounter() as reference_counter:
        reference_model(input_ids, attention_mask=input_ids > 0, use_cache=False, logits_to_keep=1).logits.cpu()
    with OperationCounter() as engine_counter:
        lab_model.compute_logits(requests)

    print(f"Operations: {engine_counter.counts.total()} in the lab, {reference_counter.counts.total()} in transformers")
    assert engine_counter.counts.total() <= 1.3 * reference_counter.counts.total()
    assert sum(count for name, count in engine_counter.counts.items() if "scaled_dot_product" in name) == layer_count


@pytest.mark.parametrize("device_gigabytes", [80, 40, 24])
def test_batches_of_an_8b_model_are_sized_from_free_memory(monkeypatch, device_gigabytes):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(build_llama_config("8b"))
    free_bytes = device_gigabytes * BYTES_PER_GIGABYTE - model.num_parameters() * model.dtype.itemsize
    monkeypatch.setattr(devices, "get_free_memory_bytes", lambda device: free_bytes)
    inputs = [ModelInput((index,) * 300) for index in range(256)]
    batch_size = max(map(len, PagedEngine(model).split_batches(inputs, 400)))
    kv_bytes = batch_size * (300 + 400) * 2**17
    assert 0.3 * free_bytes < kv_bytes < 0.7 * free_bytes
    assert (batch_size == 256) == (device_gigabytes == 80)


def test_bfloat16_error_is_at_most_1_5_times_the_transformers_error(lab_model, model_directory, device):
    """Every decoding step is compared with a float32 forward pass."""
    float32_model, bfloat16_model = (
        transformers.AutoModelForCausalLM.from_pretrained(model_directory, dtype=dtype).to(device).requires_grad_(False)
        for dtype in (torch.float32, torch.bfloat16)
    )
    # With `logit_bias`, some draft tokens from the prompt are accepted and others are rejected.
    logit_bias = dict.fromkeys(lab_model.codec.encode_text(" the story", add_special_tokens=False), 12)
    requests = make_text_requests(5, 40, sampling=SamplingParams(logit_bias=logit_bias))
    tokens_by_request, logits_by_request = {}, [[] for _ in requests]

    def record_logits(index, sequence, row_logits):
        tokens_by_request[index] = [*sequence.prompt, *sequence.response]
        logits_by_request[index].append(row_logits.clone())

    lab_model.generate_responses(requests, logits_hook=record_logits)

    for index, step_logits in enumerate(logits_by_request):
        input_ids = torch.tensor([tokens_by_request[index]], device=device)
        expected, transformers_logits = (
            model(input_ids).logits[0, -len(step_logits) :] for model in (float32_model, bfloat16_model)
        )
        max_error = 1.5 * compute_relative_error(transformers_logits, expected)
        assert compute_relative_error(torch.stack(step_logits), expected) <= max_error
