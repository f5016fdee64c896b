"""A Triton model repository with one model for each supported signature. `stub_model.py` implements them."""

import shutil
from pathlib import Path

VLLM_BOOLEAN_INPUTS = [
    "stream",
    "exclude_input_in_output",
    "return_finish_reason",
    "return_logprobs",
    "return_num_input_tokens",
    "return_num_output_tokens",
]

# Each value is (settings, inputs, outputs). A tensor spec is `name type dims`, with the suffix `?` if optional.
MODEL_SIGNATURES = {
    "vllm": (
        "model_transaction_policy { decoupled: true }",
        [
            "text_input STRING 1",
            "sampling_parameters STRING 1 ?",
            *(f"{name} BOOL 1 ?" for name in VLLM_BOOLEAN_INPUTS),
        ],
        [
            "text_output STRING -1",
            "finish_reason STRING -1",
            "logprobs STRING -1",
            "num_input_tokens UINT32 1",
            "num_output_tokens UINT32 -1",
        ],
    ),
    "renamed": (
        "max_batch_size: 8",
        ["prompt STRING 1", "max_tokens INT32 1", "temperature FP32 1 ?"],
        ["completion STRING -1"],
    ),
    "llm_api": (
        "model_transaction_policy { decoupled: true }",
        [
            "text_input STRING -1",
            "sampling_param_max_tokens INT32 1 ?",
            "sampling_param_temperature FP32 1 ?",
            "sampling_param_stop STRING -1 ?",
            "sampling_param_exclude_input_from_output BOOL 1 ?",
            *(f"{name} BOOL 1 ?" for name in ("streaming", "return_finish_reason", "stop")),
        ],
        ["text_output STRING -1", "finish_reason STRING -1"],
    ),
    "exported": ("", ["input_ids INT64 -1,-1", "attention_mask INT64 -1,-1"], ["logits FP16 -1,-1,262144"]),
    "watermarked_logits": ("", ["text_input STRING 1"], ["logits FP32 -1"]),
    "watermarked_chat": ("", ["text_input STRING 1", "max_tokens INT32 1"], ["text_output STRING 1"]),
}


def write_stub_repository(repository_directory, model_names=MODEL_SIGNATURES):
    for name in model_names:
        settings, inputs, outputs = MODEL_SIGNATURES[name]
        (repository_directory / name / "1").mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("stub_model.py"), repository_directory / name / "1" / "model.py")
        lines = [
            'backend: "python"',
            "instance_group { kind: KIND_CPU }",
            settings,
            *(_format_tensor_config("input", *spec.split()) for spec in inputs),
            *(_format_tensor_config("output", *spec.split()) for spec in outputs),
        ]
        (repository_directory / name / "config.pbtxt").write_text("\n".join(lines))
    return repository_directory


def _format_tensor_config(direction, name, data_type, dims, optional_marker=None):
    optional_field = "optional: true" if optional_marker else ""
    return f'{direction} {{ name: "{name}" data_type: TYPE_{data_type} dims: [{dims}] {optional_field} }}'
