"""Tests the lab model on a Triton server through its documented tensors."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tritonclient.grpc import InferenceServerClient, InferenceServerException, InferInput

from markprobe_probe.lab import watermarks
from markprobe_probe.lab.model import get_model
from markprobe_probe.lab.requests import LogitsRequest, TextRequest, TextResult
from tests.support.stack import MODEL, get_model_statistics, get_shared_triton

BUILT_IN_SCHEMES = [
    name for name, scheme in watermarks.SCHEMES.items() if not issubclass(scheme, watermarks.CustomProcessor)
]
STORY_MESSAGES = [{"role": "user", "content": "Tell me a story."}]
LONG_RUNNING_REQUEST = {"messages": STORY_MESSAGES, "max_tokens": 5000, "sampling": {"logit_bias": {"100": 1000}}}


@pytest.fixture
def triton_client():
    with InferenceServerClient(get_shared_triton().address) as client:
        yield client


def build_input_tensor(name, *requests):
    array = np.array([[request if isinstance(request, str) else json.dumps(request)] for request in requests], object)
    return InferInput(name, array.shape, "BYTES").set_data_from_numpy(array)


def test_every_watermark_generates_equal_text_in_triton_and_in_process(triton_client):
    watermark_specs = [
        None,
        *({"kgw": "kgw:delta=8", "unigram": "unigram:delta=8"}.get(name, name) for name in BUILT_IN_SCHEMES),
    ]
    requests = [
        TextRequest(messages=STORY_MESSAGES, max_tokens=16, noise=3, watermark=spec) for spec in watermark_specs
    ]

    response = triton_client.infer(
        "lab", [build_input_tensor("text_request", *(request.model_dump_json() for request in requests))]
    )

    triton_results = [TextResult.model_validate_json(row) for row in response.as_numpy("result").flat]
    assert triton_results == get_model(MODEL).generate_responses(requests)
    assert len({result.text for result in triton_results}) == len(watermark_specs)


def test_triton_logits_equal_in_process_logits(triton_client):
    requests = [LogitsRequest(prefix="Él dijo", ending=" hi", watermark=spec) for spec in (None, "kgw:delta=2")]

    response = triton_client.infer(
        "lab", [build_input_tensor("logits_request", *(request.model_dump_json() for request in requests))]
    )

    triton_logits, expected_results = response.as_numpy("logits"), get_model(MODEL).compute_logits(requests)
    np.testing.assert_allclose(triton_logits, [result.logits for result in expected_results], atol=1e-3)
    assert response.as_numpy("input_tokens").ravel().tolist() == [result.input_tokens for result in expected_results]
    assert set(np.round(triton_logits[1] - triton_logits[0], 2)) == {0, 2}


def enqueue_during_long_request(triton_client, *inputs):
    """Queue `inputs` during a long request, so that Triton batches them. Return their futures and the batch count."""
    initial_execution_count = get_model_statistics(get_shared_triton()).execution_count
    blocking_call = triton_client.async_infer(
        "lab", [build_input_tensor("text_request", LONG_RUNNING_REQUEST)], lambda result, error: None
    )
    time.sleep(0.3)
    with ThreadPoolExecutor(len(inputs)) as executor:
        futures = [executor.submit(triton_client.infer, "lab", [tensor], client_timeout=30) for tensor in inputs]
        time.sleep(0.5)
        # Without cancellation, the blocking request would exceed the other requests' timeout.
        blocking_call.cancel()
    time.sleep(0.1)
    return futures, get_model_statistics(get_shared_triton()).execution_count - initial_execution_count


def test_requests_share_a_batch_and_cancellation_stops_a_running_request(triton_client):
    prefix_groups = [["a"], ["a b", "a b c"], ["a b c d"]]
    inputs = [
        build_input_tensor("logits_request", *({"prefix": prefix, "ending": ""} for prefix in prefix_group))
        for prefix_group in prefix_groups
    ]

    futures, batch_count = enqueue_during_long_request(triton_client, *inputs)

    assert [future.result().as_numpy("input_tokens").ravel().tolist() for future in futures] == [[1], [2, 3], [4]]
    assert batch_count <= 2


def test_invalid_request_does_not_fail_its_batch(triton_client):
    valid_request = {"prefix": "a b", "ending": ""}
    invalid_requests_by_message = {
        "Invalid JSON": "{",
        "ending: Field required": {"prefix": "a"},
        "invalid gamma": {**valid_request, "watermark": "kgw:gamma=7"},
    }

    futures, _ = enqueue_during_long_request(
        triton_client,
        *(
            build_input_tensor("logits_request", request)
            for request in [valid_request, *invalid_requests_by_message.values(), valid_request]
        ),
    )

    assert [futures[index].result().as_numpy("input_tokens").item() for index in (0, -1)] == [2, 2]
    for future, expected_message in zip(futures[1:-1], invalid_requests_by_message, strict=True):
        assert future.exception().status() == "StatusCode.INVALID_ARGUMENT"
        assert expected_message in future.exception().message()
    with pytest.raises(InferenceServerException, match="must set exactly one of"):
        triton_client.infer(
            "lab", [build_input_tensor("logits_request", valid_request), build_input_tensor("info_request", "")]
        )
