"""The lab's speed against batched `generate` in transformers, in float32: `python -m benchmarks.lab`."""

import random
import time
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import click
import torch
from transformers import AutoModelForCausalLM, SynthIDTextWatermarkingConfig

from markprobe_api.v1.audit_pb2 import AuditOptions
from markprobe_api.v1.evidence_pb2 import ChoiceLine, Integers, Sample, WordChoices
from markprobe_probe import experiments
from markprobe_probe.experiments.base import ExperimentContext
from markprobe_probe.experiments.word_choices import CATEGORIES
from markprobe_probe.lab.model import LabModel
from markprobe_probe.lab.requests import TextRequest
from markprobe_probe.lab.watermarks import SCHEMES, SynthID
from markprobe_probe.targets.base import Prompt

INTEGER_COUNT, TIMED_INTEGER_COUNT = 1_000, 16
STORY_COUNT, SYNTHID_STORY_COUNT, STORY_TOKEN_COUNT = 16, 4, 16


def measure_seconds(function: Callable[..., object], *arguments: Any, **options: Any) -> float:
    """Return the duration of one call: CPU time if it is single-threaded, to exclude system load."""
    read_clock = (
        time.process_time if torch.get_num_threads() == 1 and not torch.cuda.is_available() else time.perf_counter
    )
    start_time = read_clock()
    function(*arguments, **options)
    return read_clock() - start_time


class ModelPair:
    """One model in the lab and in unmodified transformers, and a generator of distinct requests."""

    def __init__(self, lab_model: LabModel, reference_model: Any) -> None:
        self.lab_model, self.reference_model = lab_model, reference_model
        self._sample_numbers, self._rng = count(), random.Random(0)
        warm_up_requests = [TextRequest(messages=[{"role": "user", "content": "Hello"}], max_tokens=2)]
        self.lab_model.generate_responses(warm_up_requests)
        self.generate_with_transformers(warm_up_requests)

    def pad_inputs(self, token_rows: Sequence[Sequence[int]]) -> Any:
        """Return left-padded `input_ids` and `attention_mask` on the model's device."""
        tokenizer = self.lab_model.codec.tokenizer
        tokenizer.pad_token = tokenizer.eos_token
        batch = tokenizer.pad(
            {"input_ids": [list(token_ids) for token_ids in token_rows]}, padding_side="left", return_tensors="pt"
        )
        return batch.to(self.lab_model.device)

    def generate_with_transformers(self, requests: Sequence[TextRequest], **options: Any) -> None:
        """Run `requests` as one batch of `generate`."""
        batch = self.pad_inputs([self.lab_model.codec.encode_prompt(request.messages).tokens for request in requests])
        options |= {"do_sample": True, "top_k": 0, "max_new_tokens": requests[0].max_tokens}
        self.reference_model.generate(**batch, **options).cpu()

    def make_audit_request(self, **experiment: Any) -> TextRequest:
        """Return the request that an audit sends for a sample of `experiment`."""
        context = ExperimentContext(AuditOptions(seed=1, max_window=8), self.lab_model.info.chat)
        prompt = experiments.build_probe_request(
            Sample(number=next(self._sample_numbers), **experiment), context
        ).request
        assert isinstance(prompt, Prompt)
        return TextRequest(
            messages=list(prompt.messages),
            max_tokens=prompt.max_tokens,
            max_lines=prompt.max_lines,
            noise=prompt.sampling_seed,
        )

    def make_text_round(self, request_count: int, line_count: int) -> list[TextRequest]:
        """Return one round of a text audit, with `line_count` lines per response."""
        requests = []
        for _ in range(request_count):
            lines = [
                ChoiceLine(label="K", suffix="".join(self._rng.sample("ACDEFHLMNST", 2)), category_index=category_index)
                for category_index in self._rng.sample(range(len(CATEGORIES)), line_count)
            ]
            word_choices = WordChoices(lines=lines, example_seed=self._rng.getrandbits(32))
            requests.append(self.make_audit_request(word_choices=word_choices))
        return requests

    def make_story_requests(self, watermark: str | None) -> list[TextRequest]:
        """Return requests with short, uncached prompts, so that decoding dominates their time."""
        return [
            TextRequest(
                messages=[{"role": "user", "content": f"{sample_number:03}: tell a long story"}],
                max_tokens=STORY_TOKEN_COUNT,
                noise=sample_number,
                watermark=watermark,
            )
            for sample_number in (next(self._sample_numbers) % 1000 for _ in range(STORY_COUNT))
        ]


def print_speedup_row(workload: str, lab_seconds: float, reference_seconds: float) -> None:
    speedup = reference_seconds / lab_seconds
    print(f"| {workload} | {lab_seconds:.2f} s | {reference_seconds:.2f} s | {speedup:.1f} |", flush=True)


def print_watermark_overheads(seconds_by_scheme: dict[str | None, float]) -> None:
    """Print each scheme's time as a multiple of the time without a watermark, which has the key None."""
    print("\n| Watermark | Time relative to no watermark |\n|---|---|")
    for scheme in SCHEMES:
        print(f"| {scheme} | {seconds_by_scheme[scheme] / seconds_by_scheme[None]:.2f} |", flush=True)


@click.command(help=__doc__)
@click.argument("model_name", default="HuggingFaceTB/SmolLM2-135M-Instruct")
def main(model_name: str) -> None:
    lab_model = LabModel(model_name, "float32")
    model_pair = ModelPair(
        lab_model,
        AutoModelForCausalLM.from_pretrained(model_name, dtype=lab_model.dtype, device_map={"": lab_model.device}),
    )
    print("| Workload | Lab | transformers | Speedup |\n|---|---|---|---|")

    requests = [model_pair.make_audit_request(integers=Integers()) for _ in range(INTEGER_COUNT)]
    batch_seconds = measure_seconds(model_pair.generate_with_transformers, requests[:TIMED_INTEGER_COUNT])
    print_speedup_row(
        f"{INTEGER_COUNT:,} integers (transformers: scaled from one batch of {TIMED_INTEGER_COUNT})",
        measure_seconds(lab_model.generate_responses, requests),
        batch_seconds * INTEGER_COUNT / TIMED_INTEGER_COUNT,
    )

    for request_counts, line_count in (((2, 16), 1), ((1, 8), 4)):
        text_rounds = [model_pair.make_text_round(request_count, line_count) for request_count in request_counts]
        print_speedup_row(
            f"Text audit, {line_count}-line responses: rounds of {request_counts[0]} and {request_counts[1]} requests",
            sum(measure_seconds(lab_model.generate_responses, requests) for requests in text_rounds),
            sum(measure_seconds(model_pair.generate_with_transformers, requests) for requests in text_rounds),
        )

    synthid_config = SynthIDTextWatermarkingConfig(ngram_len=5, keys=list(SynthID().layer_keys))
    requests = model_pair.make_story_requests("synthid")[:SYNTHID_STORY_COUNT]
    print_speedup_row(
        f"SynthID: {SYNTHID_STORY_COUNT} responses of {STORY_TOKEN_COUNT} tokens",
        measure_seconds(lab_model.generate_responses, requests),
        measure_seconds(model_pair.generate_with_transformers, requests, watermarking_config=synthid_config),
    )

    schemes = [None, *SCHEMES]
    seconds_by_repeat = [
        [measure_seconds(lab_model.generate_responses, model_pair.make_story_requests(scheme)) for scheme in schemes]
        for _ in range(2)
    ]
    print_watermark_overheads(dict(zip(schemes, map(min, *seconds_by_repeat), strict=True)))


if __name__ == "__main__":
    main()
