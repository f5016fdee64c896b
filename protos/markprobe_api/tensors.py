"""Conversion between logit vectors and `Tensor` messages."""

import numpy as np
from numpy.typing import NDArray

from markprobe_api.errors import UsageError
from markprobe_api.v1.evidence_pb2 import DATA_TYPE_FLOAT16, DATA_TYPE_FLOAT32, Tensor

MAX_VOCABULARY_SIZE = 262_144

_DTYPES: dict[int, np.dtype] = {DATA_TYPE_FLOAT32: np.dtype("<f4"), DATA_TYPE_FLOAT16: np.dtype("<f2")}


def encode_tensor(vector: NDArray[np.floating]) -> Tensor:
    """Serialize a vector of logits. float16 is preserved; any other dtype becomes float32."""
    data_type = DATA_TYPE_FLOAT16 if vector.dtype == np.float16 else DATA_TYPE_FLOAT32
    return Tensor(data_type=data_type, shape=vector.shape, data=vector.astype(_DTYPES[data_type], copy=False).tobytes())


def decode_tensor(tensor: Tensor) -> NDArray[np.float32]:
    """Deserialize and validate a vector of logits. `-inf`, the logit of a suppressed token, is valid."""
    if tensor.data_type not in _DTYPES:
        raise UsageError(f"A tensor's data_type must be float32 or float16, got {tensor.data_type}.")
    if len(tensor.shape) != 1 or not 2 <= tensor.shape[0] <= MAX_VOCABULARY_SIZE:
        raise UsageError(
            f"Logits must be one vector of 2 to {MAX_VOCABULARY_SIZE:,} values, got shape {tensor.shape[:8]}."
        )
    dtype, content = _DTYPES[tensor.data_type], tensor.data
    if len(content) != tensor.shape[0] * dtype.itemsize:
        raise UsageError(f"A tensor of {tensor.shape[0]:,} {dtype.name} values cannot be {len(content):,} bytes long.")
    vector = np.frombuffer(content, dtype).astype(np.float32, copy=False)
    if not np.isfinite(vector.max()):
        raise UsageError("Logits must not contain NaN or +inf, and at least one must be finite.")
    return vector
