"""`keyed-z` on a real model, with the correct key, incorrect keys and no watermark: `python -m benchmarks.keyed`."""

import random
import statistics

import click

from markprobe_analysis.plan.descriptive.keyed import evaluate_scores
from markprobe_analysis.plan.parameters import AUDIT
from markprobe_api.results.report import TestResult
from markprobe_api.v1.audit_pb2 import AuditOptions
from markprobe_api.v1.evidence_pb2 import Keyed, Sample
from markprobe_probe import experiments
from markprobe_probe.experiments.base import ExperimentContext
from markprobe_probe.keyed import ResponseScorer
from markprobe_probe.lab import key_file
from markprobe_probe.lab.model import LabModel
from markprobe_probe.lab.requests import TextRequest
from markprobe_probe.targets.base import Prompt

SCHEMES = ("kgw", "gumbel", "synthid")
RESPONSE_COUNT = 6


def generate_responses(lab_model: LabModel, specs: list[str | None], seed: int) -> list[list[str]]:
    """Return the responses to the audit's first prompts, for each watermark in `specs`."""
    context, requests = ExperimentContext(AuditOptions(seed=seed), lab_model.info.chat), []
    for sample_number in range(RESPONSE_COUNT):
        prompt = experiments.build_probe_request(Sample(number=sample_number, keyed=Keyed()), context).request
        assert isinstance(prompt, Prompt)
        request = TextRequest(messages=list(prompt.messages), max_tokens=prompt.max_tokens, noise=prompt.sampling_seed)
        requests += [request.model_copy(update={"watermark": spec}) for spec in specs]
    texts = [result.text for result in lab_model.generate_responses(requests)]
    return [texts[index :: len(specs)] for index in range(len(specs))]


def evaluate_key(lab_model: LabModel, scheme: str, key: int, texts: list[str]) -> TestResult:
    settings = key_file.ScorerSettings.model_validate({"scheme": scheme, "vocab_size": lab_model.codec.vocab_size})
    scorer = ResponseScorer(
        key_file.list_variants(settings, {"key": key}, lab_model.info.name), lab_model.codec.tokenizer
    )
    return evaluate_scores([scorer.score_text(text) for text in texts], AUDIT.default_alpha)


def format_summary(results: list[TestResult]) -> str:
    z_scores = [result.statistic or 0 for result in results]
    detection_count = sum(result.outcome == "found" for result in results)
    mean, standard_deviation = statistics.mean(z_scores), statistics.stdev(z_scores)
    return f"{detection_count} of {len(results)} detected; z {mean:.2f} ± {standard_deviation:.2f}"


@click.command()
@click.argument("model_name", metavar="[MODEL]", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--keys", "key_count", default=50, help="The number of incorrect keys per cell.")
@click.option("--seed", default=1)
def main(model_name: str, key_count: int, seed: int) -> None:
    lab_model, rng = LabModel(model_name), random.Random(seed)
    key = rng.getrandbits(40)
    specs = [None, *(f"{scheme}:key={key}" for scheme in SCHEMES)]
    unwatermarked_texts, *texts_by_scheme = generate_responses(lab_model, specs, seed)
    print("| Scheme | Correct key | Wrong keys | Unwatermarked model |\n|---|---|---|---|")
    for scheme, watermarked_texts in zip(SCHEMES, texts_by_scheme, strict=True):
        result = evaluate_key(lab_model, scheme, key, watermarked_texts)
        cells = [f"z = {result.statistic:.1f} on {result.details['tokens']:,} tokens"]
        cells += [
            format_summary([evaluate_key(lab_model, scheme, rng.getrandbits(40), texts) for _ in range(key_count)])
            for texts in (watermarked_texts, unwatermarked_texts)
        ]
        print(f"| {scheme} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
