"""The logits of each branch of a recording must equal the logits of the corresponding request."""

import pytest
import torch

from markprobe_api.v1.evidence_pb2 import ChoiceLine, WordChoices
from tests.support.simulation.recorder import Recorder


@pytest.mark.pretrained
@torch.inference_mode()
def test_branch_of_a_single_line_equals_the_request_with_that_letter():
    recorder = Recorder("HuggingFaceTB/SmolLM2-135M-Instruct")

    def compute_hidden_states(suffix, branch_letter):
        spec = WordChoices(lines=[ChoiceLine(category_index=1, label="D", suffix=suffix)])
        return recorder.evaluate_request(spec, ["apple"], [{"last": branch_letter}])[1][0]

    original_state, branch_state = compute_hidden_states("T", "Q")
    expected_state, _ = compute_hidden_states("Q", "T")
    torch.testing.assert_close(branch_state, expected_state, atol=1e-3, rtol=1e-3)
    assert not torch.allclose(original_state, expected_state, atol=0.1)
