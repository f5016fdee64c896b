"""markprobe's lab model for Triton's Python backend. The tensor contract is in docs/triton.md."""

import json
import os
import time
import traceback
from collections.abc import Callable
from concurrent.futures import CancelledError
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from pydantic import ValidationError

from markprobe_api.errors import MarkprobeError
from markprobe_probe.lab.requests import LogitsRequest, TextRequest

CANCELLATION_POLL_INTERVAL_SECONDS = 0.25


class TritonPythonModel:
    """Triton loads this class by name, and instantiates it once per model instance."""

    def initialize(self, args: dict[str, str]) -> None:
        _check_tensor_round_trip()
        parameters = json.loads(args["model_config"])["parameters"]
        model_name, dtype, device = (_get_setting(parameters, key) for key in ("model", "dtype", "device"))
        # Triton also imports this file only to complete the configuration, and importing torch takes seconds.
        from markprobe_probe.lab.model import LabModel

        try:
            self.model = LabModel(model_name, dtype, _select_device(device or "auto", args))
            self.model.load_weights()
        except MarkprobeError as error:
            raise pb_utils.TritonModelException(str(error)) from None
        device_name = f" ({self.model.runtime.device_name})" if self.model.runtime.device_name else ""
        pb_utils.Logger.log_info(f"Lab model {model_name} loaded on device {self.model.device}{device_name}")

    def execute(self, requests: list[Any]) -> list[Any]:
        """Run `requests` as one batch. If that fails, run each separately, so that only the invalid requests fail."""
        try:
            return [pb_utils.InferenceResponse(tensors) for tensors in self._run_batch(requests)]
        except Exception as error:
            if len(requests) > 1 and not isinstance(error, CancelledError):
                traceback.clear_frames(error.__traceback__)  # The frames reference the failed batch's tensors.
                return [response for request in requests for response in self.execute([request])]
            return [pb_utils.InferenceResponse(error=_convert_error(error)) for _ in requests]

    def _run_batch(self, requests: list[Any]) -> list[list[Any]]:
        """Return the output tensors of each request."""
        inputs = [tensor for request in requests for tensor in request.inputs()]
        input_names = {tensor.name() for tensor in inputs}
        if len(input_names) != 1 or len(inputs) != len(requests):
            raise MarkprobeError("A request must set exactly one of text_request, logits_request and info_request.")
        request_rows = [tensor.as_numpy().ravel() for tensor in inputs]
        serialized_requests = list(np.concatenate(request_rows))
        is_cancelled = _make_cancellation_poll(requests)
        if input_names == {"text_request"}:
            text_requests = list(map(TextRequest.model_validate_json, serialized_requests))
            results = self.model.generate_responses(text_requests, is_cancelled=is_cancelled)
            outputs = {"result": _encode_strings([result.model_dump_json() for result in results])}
        elif input_names == {"logits_request"}:
            logits_requests = list(map(LogitsRequest.model_validate_json, serialized_requests))
            logits, token_counts = self.model.compute_logit_matrix(logits_requests, is_cancelled=is_cancelled)
            outputs = {"logits": logits, "input_tokens": np.array(token_counts, np.int32)[:, None]}
        else:
            info_json = json.dumps(self.model.info.model_dump() | self.model.runtime.model_dump())
            outputs = {"result": _encode_strings([info_json] * len(serialized_requests))}
        return [
            [pb_utils.Tensor(name, array[start_index:end_index]) for name, array in outputs.items()]
            for start_index, end_index in pairwise([0, *accumulate(map(len, request_rows))])
        ]


def _check_tensor_round_trip() -> None:
    """Raise if the backend corrupts tensors, as backends before Triton 24.11 do with numpy 2."""
    expected_array = np.arange(4, dtype=np.int32)
    # DLPack makes the backend build its own array, as for a request. A numpy capsule crashes Triton server 2.51.
    actual_array = pb_utils.Tensor.from_dlpack(
        "copy", pb_utils.Tensor("original", expected_array).to_dlpack()
    ).as_numpy()
    if not np.array_equal(actual_array, expected_array):
        raise pb_utils.TritonModelException(
            f"The Python backend corrupts tensors under numpy {np.__version__}: "
            f"{expected_array} was read as {actual_array}. Install numpy<2 for the backend, "
            "or use Triton 24.11 or later."
        )


def _get_setting(parameters: dict[str, Any], key: str) -> str:
    """Return MARKPROBE_LAB_<KEY> if it is set, else the parameter `key` of config.pbtxt, else an empty string."""
    return os.environ.get(f"MARKPROBE_LAB_{key.upper()}") or parameters.get(key, {}).get("string_value", "")


def _select_device(device_setting: str, args: dict[str, str]) -> str:
    """Return the device that `instance_group` assigns to this instance, unless `device_setting` overrides it."""
    instance_kind = args["model_instance_kind"]
    if instance_kind == "GPU" and device_setting in ("auto", "cuda"):
        return f"cuda:{args['model_instance_device_id']}"
    return "cpu" if instance_kind == "CPU" and device_setting == "auto" else device_setting


def _make_cancellation_poll(requests: list[Any]) -> Callable[[], bool]:
    """Return a function that reports whether all `requests` are cancelled. It rate-limits its calls to the server."""
    last_poll_time = time.monotonic()

    def are_all_cancelled() -> bool:
        nonlocal last_poll_time
        if time.monotonic() - last_poll_time < CANCELLATION_POLL_INTERVAL_SECONDS:
            return False
        last_poll_time = time.monotonic()
        return all(request.is_cancelled() for request in requests)

    return are_all_cancelled


def _encode_strings(strings: list[str]) -> np.ndarray:
    return np.array([[string.encode()] for string in strings], object)


def _convert_error(error: Exception) -> Any:
    triton_error = pb_utils.TritonError
    if isinstance(error, CancelledError):
        return triton_error("The request was cancelled.", triton_error.CANCELLED)
    if isinstance(error, ValidationError):
        first_error = error.errors()[0]
        field_path = ".".join(map(str, first_error["loc"])) or "The request"
        return triton_error(f"{field_path}: {first_error['msg']}.", triton_error.INVALID_ARG)
    if isinstance(error, MarkprobeError):
        return triton_error(str(error), triton_error.INVALID_ARG)
    pb_utils.Logger.log_error("".join(traceback.format_exception(error)))
    return triton_error(f"The lab model raised {type(error).__name__}; see Triton's log.", triton_error.INTERNAL)
