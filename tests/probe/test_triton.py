"""Tests the `triton/` target against a real Triton server with one stub model for each supported signature."""

import asyncio
import json
from contextlib import aclosing

import grpc
import numpy as np
import pytest
from transformers import AutoTokenizer

from deploy.processes import find_free_address
from markprobe_api.errors import MarkprobeError, TargetError, UsageError
from markprobe_api.settings import TargetSettings
from markprobe_api.v1.audit_pb2 import ACCESS_LOGITS, ACCESS_LOGPROBS, ACCESS_TEXT
from markprobe_probe.targets import open_target
from markprobe_probe.targets.base import LogitsPrompt, Prompt, TransientError
from tests.support.certificates import create_certificate
from tests.support.stack import MODEL, create_triton, get_model_statistics, get_shared_triton
from tests.support.stub_repository import write_stub_repository

TENSOR_MAPPING = {"text_input": "prompt", "text_output": "completion"}
SECRET = "open-sesame-1234"


def build_prompts(text, max_tokens=100, **options):
    return [Prompt([{"role": "user", "content": text}], max_tokens, **options)]


async def open_triton_target(model, base_url=None, **settings):
    base_url = base_url or get_shared_triton().address
    return aclosing(await open_target(TargetSettings(model=f"triton/{model}", base_url=base_url, **settings)))


def send_request(model, prompts, **settings):
    async def fetch_response():
        async with await open_triton_target(model, **settings) as target:
            [response] = await (
                target.compute_logits if isinstance(prompts[0], LogitsPrompt) else target.generate_responses
            )(prompts)
            return target, response

    return asyncio.run(fetch_response())


def create_stub_server(directory, **arguments):
    return create_triton(directory, repository=write_stub_repository(directory / "models", ["vllm"]), **arguments)


@pytest.mark.parametrize("reply_format", ["text", "stream"])
def test_vllm_response_excludes_the_prompt_and_no_sampling_setting_is_sent(reply_format):
    target, response = send_request("vllm", build_prompts("héllo"), reply_format=reply_format)

    assert json.loads(response.text) == {"prompt": "héllo", "max_tokens": 100}
    assert (response.finish_reason, response.input_tokens, response.output_tokens, response.tokens) == (
        "stop",
        5,
        6,
        [],
    )
    assert (target.access, target.is_chat) == (ACCESS_LOGPROBS, False)


@pytest.mark.parametrize("reply_format", ["text", "stream"])
def test_logprobs_contain_the_sampled_token_and_the_top_candidates(reply_format):
    _, response = send_request("vllm", build_prompts("hi", 2, top_logprobs=2), reply_format=reply_format)

    assert [token.text for token in response.tokens] == ['{"prompt', '": "hi",']
    assert response.tokens[1].top_logprobs == [("a", -0.5), ("b", -1.5)]
    assert response.finish_reason == "length"


def test_chat_template_system_prompt_and_request_fields_are_applied():
    request_fields = {"temperature": 0.5, "n": 4, "messages": [{"role": "system", "content": "Be brief."}]}
    target, response = send_request(
        "vllm", build_prompts("hi"), tokenizer=MODEL, request_fields=request_fields, prompt_template="Q: {prompt}"
    )

    expected_prompt = (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nQ: hi<|im_end|>\n<|im_start|>assistant\n"
    )
    assert json.loads(response.text) == {"prompt": expected_prompt, "temperature": 0.5, "max_tokens": 100}
    assert target.is_chat


def test_top_level_fields_override_nested_sampling_parameters():
    request_body = {"text_input": "old", "sampling_parameters": '{"temperature": 0.2, "top_p": 0.9, "max_tokens": 1}'}
    _, response = send_request("vllm", build_prompts("hi"), request_fields={**request_body, "temperature": 0.5})

    assert json.loads(response.text) == {"prompt": "hi", "temperature": 0.5, "top_p": 0.9, "max_tokens": 100}


def test_renamed_tensors_are_mapped_and_the_echoed_prompt_is_removed():
    target, response = send_request(
        "renamed", build_prompts("hi", 7), tensors=TENSOR_MAPPING, request_fields={"temperature": 0.5}
    )

    assert response.text == " 7 0.5"
    assert target.access == ACCESS_TEXT


@pytest.mark.parametrize(
    ("fields", "expected_parameters"),
    [
        ({}, {"streaming": False}),
        ({"temperature": 0.5, "stop": ["END"], "stream": True}, {"temperature": 0.5, "stop": "END", "streaming": True}),
        (
            {"sampling_param_temperature": 0.5, "sampling_param_max_tokens": 1, "streaming": True, "seed": None},
            {"temperature": 0.5, "streaming": True},
        ),
    ],
)
def test_llm_api_backend_receives_length_and_sampling_parameters(fields, expected_parameters):
    _, response = send_request("llm_api", build_prompts("hi"), request_fields=fields)

    assert json.loads(response.text) == {"max_tokens": 100, **expected_parameters}
    assert response.finish_reason == "stop"


def test_llm_api_backend_reports_truncation():
    _, response = send_request("llm_api", build_prompts("hi", 5), reply_format="stream")

    assert (len(response.text), response.finish_reason) == (5, "length")


def test_token_id_model_returns_last_position_logits():
    # The response exceeds gRPC's default message size limit of 4 MiB.
    logits_prompt = LogitsPrompt("One two three four five six seven eight nine", " ten")
    target, response = send_request("exported", [logits_prompt], tokenizer=MODEL)

    token_ids = AutoTokenizer.from_pretrained(MODEL)(logits_prompt.prefix + logits_prompt.suffix).input_ids
    assert (response.logits.shape, response.logits.dtype) == ((262_144,), np.float32)
    assert (response.logits.argmax(), response.logits.max(), response.input_tokens) == (
        token_ids[-1],
        len(token_ids),
        len(token_ids),
    )
    assert (target.access, target.is_logits_only) == (ACCESS_LOGITS, True)


@pytest.mark.parametrize(
    ("model", "settings", "expected_message"),
    [
        ("absent", {}, "no model named 'absent'"),
        ("renamed", {}, "inputs prompt, max_tokens, temperature and the outputs completion"),
        ("renamed", {"tensors": TENSOR_MAPPING, "request_fields": {"top_q": 1}}, "no input 'top_q'"),
        (
            "renamed",
            {"tensors": TENSOR_MAPPING, "request_fields": {"temperature": "hot"}},
            "cannot be converted to FP32",
        ),
        ("renamed", {"tensors": TENSOR_MAPPING | {"length": "max_tokens"}}, "no input for the response length"),
        ("exported", {}, "requires --tokenizer"),
        ("exported", {"tokenizer": MODEL}, "returns logits and no text"),
        ("vllm", {"request_fields": {"top_q": 1}}, "rejected a sampling parameter"),
        ("vllm", {"watermark": "kgw"}, "watermark does not apply"),
        ("vllm", {"api": "chat"}, "chat template"),
        ("vllm", {"reply_format": "tool"}, "does not support reply_format 'tool'"),
        ("vllm", {"headers": {"x-key": f"{SECRET}\n1"}}, "invalid in gRPC metadata"),
        ("vllm", {"base_url": f"me:{SECRET}@127.0.0.1:1"}, "HOST:PORT"),
        ("vllm", {"base_url": "http://127.0.0.1:1/v2"}, "HOST:PORT"),
    ],
)
def test_invalid_configuration_raises_a_single_line_error(model, settings, expected_message):
    with pytest.raises(MarkprobeError, match=expected_message) as error_info:
        send_request(model, build_prompts("hi"), **settings)
    assert "\n" not in str(error_info.value)
    assert SECRET not in str(error_info.value)


def test_connection_error_contains_the_address_and_is_not_billed():
    address = find_free_address()
    with pytest.raises(TransientError, match=f"Cannot connect to Triton at {address}") as error_info:
        send_request("vllm", build_prompts("hi"), base_url=address)
    assert not error_info.value.is_billed


def test_call_supports_timeout_and_cancellation():
    async def cancel_and_resend_request():
        async with await open_triton_target("vllm") as target:
            generation_task = asyncio.create_task(target.generate_responses(build_prompts("sleep")))
            await asyncio.sleep(0.1)
            generation_task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await generation_task
            assert "again" in (await target.generate_responses(build_prompts("again")))[0].text

    asyncio.run(cancel_and_resend_request())
    with pytest.raises(TransientError, match="before the timeout"):
        send_request("vllm", build_prompts("sleep"), timeout=0.5)


def test_restricted_tls_server_requires_the_ca_bundle_and_the_header(tmp_path):
    certificate_file, key_file = create_certificate(tmp_path, "rsa:2048")
    tls_options = ["--grpc-use-ssl=true", f"--grpc-server-cert={certificate_file}", f"--grpc-server-key={key_file}"]
    server = create_stub_server(tmp_path, options=[*tls_options, f"--grpc-restricted-protocol=inference:key={SECRET}"])
    server.credentials = grpc.ssl_channel_credentials(certificate_file.read_bytes())
    tls_settings = {"base_url": server.address, "ca_bundle": certificate_file}

    with server:
        _, response = send_request(
            "vllm", build_prompts("hi"), **tls_settings, headers={"Triton-GRPC-Protocol-Key": SECRET}
        )
        assert "hi" in response.text
        with pytest.raises(TargetError, match="rejected the credentials") as error_info:
            send_request("vllm", build_prompts("hi"), **tls_settings)
        assert not isinstance(error_info.value, TransientError)
        for address_without_ca in (server.address, f"grpcs://{server.address}"):
            with pytest.raises(TargetError, match="Cannot connect to"):
                send_request("vllm", build_prompts("hi"), base_url=address_without_ca)
        with pytest.raises(UsageError, match="CA bundle"):
            send_request("vllm", build_prompts("hi"), base_url=server.address, ca_bundle=tmp_path / "absent.pem")


def test_requests_are_balanced_and_skip_a_failed_replica_until_it_recovers(tmp_path):
    async def assert_failover_and_recovery(second_replica):
        async with await open_triton_target(
            "vllm", f"{get_shared_triton().address}, {second_replica.address}"
        ) as target:

            async def send_concurrent_requests():
                return await asyncio.gather(
                    *(target.generate_responses(build_prompts("hi")) for _ in range(8)), return_exceptions=True
                )

            initial_inference_count = get_model_statistics(second_replica, "vllm").inference_count
            await send_concurrent_requests()
            assert get_model_statistics(second_replica, "vllm").inference_count - initial_inference_count == 4

            second_replica.kill()
            assert sum(isinstance(result, TransientError) for result in await send_concurrent_requests()) == 4
            assert not any(isinstance(result, Exception) for result in await send_concurrent_requests())

            await asyncio.to_thread(second_replica.start)
            async with asyncio.timeout(30):
                while not get_model_statistics(second_replica, "vllm").inference_count:
                    assert not any(isinstance(result, Exception) for result in await send_concurrent_requests())
                    await asyncio.sleep(0.2)

    with create_stub_server(tmp_path) as second_replica:
        asyncio.run(assert_failover_and_recovery(second_replica))
        second_replica.kill()
    _, response = send_request(
        "vllm", build_prompts("hi"), base_url=f"{second_replica.address},{get_shared_triton().address}"
    )
    assert "hi" in response.text


def test_replicas_must_serve_the_same_model(tmp_path):
    mismatched_replica = create_stub_server(tmp_path)
    config_file = tmp_path / "models" / "vllm" / "config.pbtxt"
    config_file.write_text(config_file.read_text().replace("return_logprobs", "return_nothing"))

    with mismatched_replica, pytest.raises(TargetError, match="serves a different model"):
        send_request(
            "vllm", build_prompts("hi"), base_url=f"{get_shared_triton().address},{mismatched_replica.address}"
        )
