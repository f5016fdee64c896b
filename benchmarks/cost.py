"""The cost of a text verdict with markprobe and with the published tests: `python -m benchmarks.cost`.

The peers' recordings and results are cached in `.local/peers`, so a run resumes. markprobe's results are not cached.
"""

import pickle
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np

from benchmarks.peers import PEERS
from benchmarks.peers.replay import Cost, PeerResult
from benchmarks.peers.study import PeerStudy, SizeSelection, add_key
from markprobe_analysis.plan.parameters import AUDIT
from markprobe_probe.lab.model import get_model
from markprobe_probe.lab.tokenization import TextCodec
from markprobe_probe.targets.base import Prompt, Response
from tests.support.audit import run_audit
from tests.support.simulation import Recording, SimulatedModel, load_recording

CACHE_DIRECTORY = Path(__file__).parents[1] / ".local" / "peers"
WATERMARKS = ("gumbel", "dual-gumbel", "synthid", "textgrain:window=4", "kgw:delta=2,window=4")
"""Each watermark has a context width of 4, which the peers' prompts assume."""
ALPHA, PUBLISHED_ALPHA = AUDIT.default_alpha, 0.05
NULL_TEMPERATURES = (1, 0.7, 0)
"""The temperatures of the unwatermarked model. Watermarked models use temperature 1."""
FIRST_EVALUATION_KEY = 3_000_001
COLUMNS = (
    *("Watermark", "Test", "α", "Size", "Requests", "Tokens", "Power, %", "False alarms, %"),
    *("Request ratio", "Token ratio"),
)


class Trial(NamedTuple):
    is_detected: bool
    cost: Cost


TrialRunner = Callable[[str | None, float], Sequence[Trial]]
"""Takes a watermark and a temperature, and returns one trial per evaluation key."""


class Measurement(NamedTuple):
    """The performance of one test on one watermark."""

    test_name: str
    alpha: float
    sample_size: tuple
    power: float
    mean_cost: Cost
    false_alarm_rates: list[float]
    """One rate for each of `NULL_TEMPERATURES`."""


def measure_test(
    test_name: str, alpha: float, sample_size: tuple, run_trials: TrialRunner, watermark: str
) -> Measurement:
    def compute_detection_rate(trials: Sequence[Trial]) -> float:
        return sum(trial.is_detected for trial in trials) / len(trials)

    trials = run_trials(watermark, 1)
    mean_cost = Cost(*np.mean([trial.cost for trial in trials], axis=0))
    false_alarm_rates = [compute_detection_rate(run_trials(None, temperature)) for temperature in NULL_TEMPERATURES]
    return Measurement(test_name, alpha, sample_size, compute_detection_rate(trials), mean_cost, false_alarm_rates)


def run_markprobe_trial(
    recording: Recording, codec: TextCodec, watermark: str | None, key: int, temperature: float = 1
) -> Trial:
    """Run one default text audit. `codec` counts its tokens, as it does for the peers."""
    model = SimulatedModel(recording, add_key(watermark, key), seed=key, temperature=temperature)

    def generate_responses(prompts: Sequence[Any]) -> list[Response]:
        return list(map(count_tokens, prompts, model.generate_responses(prompts)))

    def count_tokens(prompt: Prompt, response: Response) -> Response:
        return replace(
            response,
            input_tokens=codec.encode_prompt(prompt.messages).length,
            output_tokens=len(codec.encode_text(response.text, add_special_tokens=False)),
        )

    report = run_audit(generate_responses, "text", verdict_only=True, seed=key)
    usage = report.usage.to_verdict or report.usage
    return Trial(report.verdict == "watermarked", Cost(usage.requests, usage.input_tokens, usage.output_tokens))


def measure_markprobe(model_name: str, keys: range) -> dict[str, Measurement]:
    """Return markprobe's measurement for each watermark."""
    recording, codec = load_recording(model_name), get_model(model_name).codec

    @cache
    def run_trials(watermark: str | None, temperature: float) -> list[Trial]:
        return [run_markprobe_trial(recording, codec, watermark, key, temperature) for key in keys]

    return {watermark: measure_test("markprobe", ALPHA, (), run_trials, watermark) for watermark in WATERMARKS}


def load_or_compute(cache_key: tuple, compute_value: Callable[[], Any]) -> Any:
    """Return the value cached on disk under `cache_key`. On a cache miss, compute and store it."""
    path = CACHE_DIRECTORY / (re.sub(r"[^\w.]+", "-", " ".join(map(str, cache_key))) + ".pickle")
    if not path.exists():
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(".partial")
        temporary_path.write_bytes(pickle.dumps(compute_value()))
        temporary_path.replace(path)
    return pickle.loads(path.read_bytes())


class PeerBenchmark:
    """Measures the peers in `studies` on the evaluation `keys`."""

    def __init__(self, model_name: str, studies: dict[str, PeerStudy], keys: range) -> None:
        self._model_name, self._studies, self._keys = model_name, studies, keys

    def measure_tuned_peers(self, watermark: str) -> Iterator[Measurement]:
        """Yield each peer's measurement at both values of α, at the size selected for `watermark`."""
        for peer_name in self._studies:
            for alpha in (ALPHA, PUBLISHED_ALPHA):
                if selection := self._select_size(peer_name, watermark, alpha):
                    run_trials = partial(self._run_trials, {peer_name: selection.sample_size}, alpha)
                    yield measure_test(peer_name, alpha, selection.sample_size, run_trials, watermark)

    def select_common_sizes(self, peer_names: Sequence[str]) -> dict[str, tuple]:
        """Return the sizes for an unknown scheme, with `ALPHA` split equally among `peer_names`.

        Each peer runs at its largest selected size among the watermarks for which it reaches `TARGET_POWER`. A peer
        that reaches `TARGET_POWER` for no watermark is omitted.
        """
        sample_sizes = {}
        for peer_name in peer_names:
            selections = [self._select_size(peer_name, watermark, ALPHA / len(peer_names)) for watermark in WATERMARKS]
            if candidates := [
                selection.sample_size for selection in selections if selection and selection.has_target_power
            ]:
                sample_sizes[peer_name] = max(
                    candidates, key=lambda sample_size: (sample_size.request_count, sample_size)
                )
        return sample_sizes

    def measure_untuned_peers(self, test_name: str, peer_names: Sequence[str], watermark: str) -> Measurement:
        """Measure the union of `peer_names` at their common sizes: a watermark is detected if any peer rejects."""
        run_trials = partial(self._run_trials, self.select_common_sizes(peer_names), ALPHA / len(peer_names))
        return measure_test(test_name, ALPHA, (), run_trials, watermark)

    def _select_size(self, peer_name: str, watermark: str, alpha: float) -> SizeSelection | None:
        select_size = partial(self._studies[peer_name].select_size, watermark, alpha)
        return load_or_compute((self._model_name, peer_name, "size", watermark, alpha), select_size)

    def _run_trials(
        self, sample_sizes: dict[str, tuple], alpha: float, watermark: str | None, temperature: float
    ) -> list[Trial]:
        results_by_peer = [
            self._run_peer(peer_name, sample_size, watermark, temperature)
            for peer_name, sample_size in sample_sizes.items()
        ]
        return [
            Trial(
                any(result.p_value <= alpha for result in results),
                Cost(*np.sum([result.cost for result in results], axis=0)),
            )
            for results in zip(*results_by_peer, strict=True)
        ]

    def _run_peer(
        self, peer_name: str, sample_size: tuple, watermark: str | None, temperature: float
    ) -> list[PeerResult]:
        return load_or_compute(
            (self._model_name, peer_name, tuple(sample_size), watermark, temperature, self._keys),
            lambda: [
                self._studies[peer_name].run_trial(sample_size, watermark, key, temperature) for key in self._keys
            ],
        )


def create_peer_benchmark(model_name: str, keys: range) -> PeerBenchmark:
    model, studies = get_model(model_name), {}
    for peer_name, peer in PEERS.items():
        recording = load_or_compute((model_name, peer_name, "recording"), partial(peer.record_logits, model))
        studies[peer_name] = PeerStudy(peer, recording, model.codec.vocab_size)
    return PeerBenchmark(model_name, studies, keys)


def measure_peers(benchmark: PeerBenchmark, watermark: str) -> list[Measurement]:
    """Return the measurements of the tuned peers, and of two strategies for an unknown scheme."""
    return [
        *benchmark.measure_tuned_peers(watermark),
        benchmark.measure_untuned_peers("all peers, untuned", list(PEERS), watermark),
        benchmark.measure_untuned_peers("Water-Probe, untuned", ["Water-Probe"], watermark),
    ]


def format_row(watermark: str, measurement: Measurement, markprobe_cost: Cost) -> str:
    """Return a Markdown row of `COLUMNS`. A ratio is `markprobe_cost` divided by the cost of `measurement`."""
    cost = measurement.mean_cost
    cells = [
        f"`{watermark}`",
        measurement.test_name,
        f"{measurement.alpha:g}",
        "×".join(map(str, measurement.sample_size)),
        f"{cost.request_count:,.0f}",
        f"{cost.total_token_count:,.0f}",
        f"{100 * measurement.power:.0f}",
        ", ".join(f"{100 * rate:.0f}" for rate in measurement.false_alarm_rates),
        f"{markprobe_cost.request_count / cost.request_count:.2f}",
        f"{markprobe_cost.total_token_count / cost.total_token_count:.2f}",
    ]
    return f"| {' | '.join(cells)} |"


@click.command(help=__doc__)
@click.option("--model", "model_name", default="HuggingFaceTB/SmolLM2-360M-Instruct", show_default=True)
@click.option("--runs", "run_count", default=50, type=click.IntRange(1), help="Evaluation keys for each peer.")
@click.option("--audits", "audit_count", default=16, type=click.IntRange(1), help="Evaluation keys for markprobe.")
def main(model_name: str, run_count: int, audit_count: int) -> None:
    peer_keys = range(FIRST_EVALUATION_KEY, FIRST_EVALUATION_KEY + run_count)
    audit_keys = range(FIRST_EVALUATION_KEY, FIRST_EVALUATION_KEY + audit_count)
    benchmark = create_peer_benchmark(model_name, peer_keys)
    peer_measurements = {watermark: measure_peers(benchmark, watermark) for watermark in WATERMARKS}
    peer_sample_sizes = benchmark.select_common_sizes(list(PEERS)), benchmark.select_common_sizes(["Water-Probe"])
    print("Untuned sizes of all peers: {}\nUntuned size of Water-Probe alone: {}\n".format(*peer_sample_sizes))
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for watermark, markprobe_measurement in measure_markprobe(model_name, audit_keys).items():
        for measurement in (markprobe_measurement, *peer_measurements[watermark]):
            print(format_row(watermark, measurement, markprobe_measurement.mean_cost))


if __name__ == "__main__":
    main()
