import pytest

from tests.support.stack import MODEL, Stack, get_shared_triton

USER_MODEL_TARGETS = """
[targets.user-logits]
model = "triton/watermarked_logits"
base_url = "{address}"

[targets.user-chat]
model = "triton/watermarked_chat"
base_url = "{address}"
tokenizer = "{tokenizer}"
"""


@pytest.fixture(scope="session")
def stack(tmp_path_factory):
    """Both services, connected to the shared Triton server. Tests must not stop these three processes."""
    settings = USER_MODEL_TARGETS.format(address=get_shared_triton().address, tokenizer=MODEL)
    with Stack(tmp_path_factory.mktemp("stack"), [get_shared_triton()], settings=settings) as running_stack:
        yield running_stack
