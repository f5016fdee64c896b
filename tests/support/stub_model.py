"""The `model.py` of the Triton models in `stub_repository.py`. The model NAME runs the function `run_NAME_model`."""

import json
import re
import time

import numpy as np
import triton_python_backend_utils as pb_utils

VOCABULARY_SIZE = 262_144
SAMPLING_PARAMETERS = {"max_tokens", "temperature", "top_p", "logprobs", "seed"}


class TritonPythonModel:
    def initialize(self, args):
        self.model_function = globals()[f"run_{args['model_name']}_model"]
        self.is_decoupled = pb_utils.using_decoupled_model_transaction_policy(json.loads(args["model_config"]))

    def execute(self, requests):
        if not self.is_decoupled:
            return [next(self.generate_responses(request)) for request in requests]
        for request in requests:
            sender = request.get_response_sender()
            for response in self.generate_responses(request):
                sender.send(response)
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def generate_responses(self, request):
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        try:
            for outputs in self.model_function(**inputs):
                yield pb_utils.InferenceResponse([pb_utils.Tensor(name, array) for name, array in outputs.items()])
        except ValueError as error:
            yield pb_utils.InferenceResponse(error=pb_utils.TritonError(str(error)))


def create_string_array(*values):
    return np.array([value.encode() for value in values], object)


def run_vllm_model(text_input, sampling_parameters, stream=False, exclude_input_in_output=False, **return_flags):
    """Return `text_input` and `sampling_parameters` as JSON, eight characters per token, in vLLM's output tensors."""
    prompt, parameters = text_input.item().decode(), json.loads(sampling_parameters.item())
    if not parameters.keys() <= SAMPLING_PARAMETERS:
        raise ValueError("Error generating stream: 'NoneType' object has no attribute 'lora_name'")
    if prompt == "sleep":
        time.sleep(1)
    tokens = re.findall(".{1,8}", json.dumps({"prompt": prompt, **parameters}))
    output_tokens = tokens[: parameters["max_tokens"]]
    chunks = [[token] for token in output_tokens] if stream else [output_tokens]
    for chunk in chunks:
        finish_reason = "None" if chunk is not chunks[-1] else "stop" if output_tokens == tokens else "length"
        logprobs = [
            {
                7: {"logprob": -9.0, "rank": 40, "decoded_token": token},
                1: {"logprob": -0.5, "rank": 1, "decoded_token": "a"},
                2: {"logprob": -1.5, "rank": 2, "decoded_token": "b"},
            }
            for token in chunk
        ]
        optional_outputs = {
            "finish_reason": create_string_array(finish_reason),
            "logprobs": create_string_array(json.dumps(logprobs if "logprobs" in parameters else None)),
            "num_input_tokens": np.array(len(prompt), np.uint32),
            "num_output_tokens": np.array([len(chunk)], np.uint32),
        }
        echoed_prompt = "" if stream or exclude_input_in_output else prompt
        yield {"text_output": create_string_array(echoed_prompt + "".join(chunk))} | {
            name: array for name, array in optional_outputs.items() if return_flags.get(f"return_{name}")
        }


def run_renamed_model(prompt, max_tokens, temperature=None):
    """Return the input tensors `prompt`, `max_tokens` and `temperature` as text."""
    text = f"{prompt.item().decode()} {max_tokens.item()} {temperature if temperature is None else temperature.item()}"
    yield {"completion": create_string_array(text).reshape(1, 1)}


def run_llm_api_model(text_input, streaming=False, return_finish_reason=False, **parameters):
    """Return `parameters` as JSON, one character per token. As in TensorRT-LLM, streamed text is cumulative."""
    parameters = {name.removeprefix("sampling_param_"): array.item() for name, array in parameters.items()}
    echoed_prompt = "" if parameters.pop("exclude_input_from_output", False) else text_input.item().decode()
    full_text = json.dumps(parameters | {"streaming": bool(streaming)}, default=bytes.decode)
    text = full_text[: parameters.get("max_tokens", 32)]
    for length in range(1 if streaming else len(text), len(text) + 1):
        finish_reason = "None" if length < len(text) else "stop" if text == full_text else "length"
        outputs = {"text_output": create_string_array(echoed_prompt + text[:length])}
        yield outputs | ({"finish_reason": create_string_array(finish_reason)} if return_finish_reason else {})


def run_exported_model(input_ids, attention_mask):
    """Return logits at every position, as an ONNX export does. The most likely token is the input token."""
    logits = np.zeros((*input_ids.shape, VOCABULARY_SIZE), np.float16)
    np.put_along_axis(logits, input_ids[..., None], attention_mask.cumsum(1)[..., None], axis=2)
    yield {"logits": logits}


def query_lab_model(input_name, request, output_names):
    tensor = pb_utils.Tensor(input_name, create_string_array(json.dumps(request)).reshape(1, 1))
    response = pb_utils.InferenceRequest(model_name="lab", requested_output_names=output_names, inputs=[tensor]).exec()
    return pb_utils.get_output_tensor_by_name(response, output_names[0]).as_numpy()[0].copy()


def run_watermarked_logits_model(text_input):
    """Return the lab model's logits, with a watermark that is not part of the request."""
    request = {"prefix": "", "ending": text_input.item().decode(), "watermark": "kgw:gamma=0.5,delta=3"}
    yield {"logits": query_lab_model("logits_request", request, ["logits"])}


def run_watermarked_chat_model(text_input, max_tokens):
    """Return the lab model's watermarked text. `text_input` must use the model's chat template."""
    messages = re.findall(r"<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>", text_input.item().decode(), re.DOTALL)
    request = {
        "messages": [{"role": role, "content": content} for role, content in messages],
        "max_tokens": max_tokens.item(),
        "watermark": "gumbel",
        "noise": time.time_ns(),
    }
    yield {
        "text_output": create_string_array(
            json.loads(query_lab_model("text_request", request, ["result"]).item())["text"]
        )
    }
