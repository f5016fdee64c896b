import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from markprobe_api import tensors
from markprobe_api.errors import UsageError
from markprobe_api.v1.evidence_pb2 import Tensor

HYPOTHESIS_SETTINGS = settings(derandomize=True, deadline=None, max_examples=300, database=None)


@HYPOTHESIS_SETTINGS
@given(arrays(st.sampled_from(["<f2", "<f4", ">f4"]), st.integers(0, 9)), st.sampled_from([1, -1, 2]))
def test_valid_vector_round_trips_and_invalid_vector_is_rejected(vector, stride):
    vector = vector[::stride]
    is_valid = len(vector) >= 2 and np.isfinite(vector).any() and (vector < np.inf).all()
    try:
        decoded_vector = tensors.decode_tensor(Tensor.FromString(tensors.encode_tensor(vector).SerializeToString()))
    except UsageError:
        assert not is_valid
    else:
        assert is_valid
        assert np.array_equal(decoded_vector, vector)


@HYPOTHESIS_SETTINGS
@given(st.integers(-1, 3), st.lists(st.integers(0, 4) | st.integers(0, 2**32 - 1), max_size=2), st.binary(max_size=16))
def test_arbitrary_message_is_decoded_or_raises_usage_error(data_type, shape, payload):
    try:
        decoded_vector = tensors.decode_tensor(Tensor(data_type=data_type, shape=shape, data=payload))
    except UsageError:
        return
    assert list(decoded_vector.shape) == shape
    assert not np.isnan(decoded_vector).any()
