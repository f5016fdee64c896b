"""Reads `.npy` and safetensors files. Pickles are never loaded."""

import math
from collections.abc import Iterator
from pathlib import Path
from tokenize import TokenError
from typing import Any

import ml_dtypes  # noqa: F401 (registers bfloat16 with NumPy)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from markprobe_api import limits, tensors
from markprobe_api.errors import UsageError


def read_array(path: Path, file_name: str, tensor_name: str = "") -> NDArray[Any] | None:
    """Return the array of a `.npy` file or a tensor of a safetensors file, or None for any other format."""
    with path.open("rb") as file:
        magic_bytes = file.read(9)
    if magic_bytes.startswith(np.lib.format.MAGIC_PREFIX):
        try:
            return np.load(path, mmap_mode="r", allow_pickle=False)
        except (ValueError, EOFError, TokenError):
            raise UsageError(
                f"{file_name} is truncated, or contains pickled objects, which are never loaded."
            ) from None
    if magic_bytes[4:] == b"\0\0\0\0{":
        return _read_safetensors(path, file_name, tensor_name)
    if magic_bytes.startswith((b"\x80", b"PK\x03\x04")):
        raise UsageError(
            f"{file_name} is a pickle, a ZIP archive or a spreadsheet; save it as .npy, safetensors or CSV."
        )
    return None


def iterate_logit_rows(array: NDArray[Any], file_name: str) -> Iterator[NDArray[np.float32]]:
    """Yield each vector along the last axis, after the validation that applies to a target's logits."""
    if not array.size or not array.ndim or not (array.dtype.kind == "f" or array.dtype.name == "bfloat16"):
        raise UsageError(
            f"{file_name} must contain floating-point logits, or one row of integers; "
            f"got dtype {array.dtype.name} and shape {array.shape}."
        )
    row_count = math.prod(array.shape[:-1])
    if row_count > limits.MAX_SAMPLES:
        raise UsageError(
            f"{file_name} has more than {limits.MAX_SAMPLES:,} vectors; the vocabulary must be the last axis."
        )
    if row_count > array.shape[-1] * 10:
        raise UsageError(f"{file_name} has the shape {array.shape}; the vocabulary must be the last axis.")
    for row_number, index in enumerate(np.ndindex(array.shape[:-1]), 1):
        try:
            row = tensors.decode_tensor(tensors.encode_tensor(np.asarray(array[index], np.float32)))
        except UsageError as error:
            raise UsageError(f"Row {row_number} of {file_name}: {error}") from None
        if row.min() >= 0 and abs(row.sum() - 1) < 0.02:
            raise UsageError(
                f"Row {row_number} of {file_name} contains probabilities; save logits or log-probabilities."
            )
        yield row


def _read_safetensors(path: Path, file_name: str, tensor_name: str) -> NDArray[Any]:
    try:
        with safe_open(path, "numpy") as file:
            tensor_names = list(file.keys())
            tensor_name = tensor_name or (tensor_names[0] if len(tensor_names) == 1 else "logits")
            if tensor_name not in tensor_names:
                formatted_names = ", ".join(tensor_names[:10])
                raise UsageError(
                    f"{file_name} has no tensor {tensor_name!r}; choose one of {formatted_names} with --column."
                )
            return file.get_tensor(tensor_name)
    except (SafetensorError, TypeError, AttributeError):
        raise UsageError(
            f"{file_name} is a corrupt safetensors file, or has a dtype that NumPy does not support."
        ) from None
