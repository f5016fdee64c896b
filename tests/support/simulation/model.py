"""A target that parses the probe's prompts, and samples responses from a recording with the lab's sampler."""

import random
import re
import threading
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import torch

from markprobe_probe.experiments import numbers, openings, word_choices
from markprobe_probe.lab import sampler, watermarks
from markprobe_probe.lab.requests import SamplingParams
from markprobe_probe.lab.watermarks.base import SequenceState
from markprobe_probe.targets.base import Prompt, Response, Token
from tests.support.simulation.recording import SECOND_LAST_LETTER_COUNT, Recording

VOCABULARY_SIZE = 8192
TOKEN_REGEX = re.compile(r" ?[A-Za-z]+|\s|.")
REQUEST_LINE_REGEX = re.compile(r"(\d+\. )?(([A-Z]) .*a random (\w+) \w+ \w+) \(([A-Z](?:[ -][A-Z])*)\)")
EXAMPLE_RESPONSE_REGEX = re.compile(r" [A-Z] [A-Za-z]{2,}$", re.MULTILINE)
CONSTANT_EXAMPLE_REGEX = re.compile(r"1\. .*\)\n2\. .*\)\n1\. .*\n2\. .*\n(?=1\. )")
"""The constant example of a multi-line request. The recordings have no such example, so it selects no draw."""
INTEGER_LOGITS = np.random.default_rng(0).normal(size=100)
WORD_LIST_LENGTH = 12
TABLE_NAMES = {
    (False, False): "single",
    (False, True): "capitalized",
    (True, False): "pair",
    (True, True): "capitalized pair",
}
"""The key is (whether the suffix has several letters, whether the examples are capitalized)."""


@lru_cache(maxsize=65_536)
def encode_text(text: str) -> tuple[int, ...]:
    """Encode `text` as token IDs from the upper half of the vocabulary, which no recorded word uses."""
    half_vocabulary_size = VOCABULARY_SIZE // 2
    return tuple(
        half_vocabulary_size + zlib.crc32(token_text.encode()) % half_vocabulary_size
        for token_text in TOKEN_REGEX.findall(text)
    )


@dataclass
class SamplingStep:
    """The inputs of one sampling step, and its results `token_id` and `top_logprobs`."""

    sequence: SequenceState
    logits: np.ndarray
    token_ids: np.ndarray
    token_id: int = -1
    top_logprobs: Sequence[tuple[str, float]] = ()


@dataclass
class SimulatedLine:
    """A `text` prefix and a sampled word. The line is well-formed if all `format_steps` sample candidate 0."""

    text: str
    word_step: SamplingStep
    format_steps: list[SamplingStep] = field(default_factory=list)


class SimulatedModel:
    """A simulated model. `__call__` maps messages to response text, and `generate_responses` takes a prompt batch.

    `sampling_options` are a lab model's request fields. `shared_bias_std` and `spelling_bias_std` are the standard
    deviations of a Gaussian bias on each (last letter, word) pair: shared by both spellings of the word, and per
    spelling, respectively. With `bias_position=2` the bias depends on the second-last letter instead, as in a model
    that derives its word from the suffix.
    """

    def __init__(
        self,
        recording: Recording,
        watermark: str | None = None,
        *,
        seed: int = 0,
        has_response_cache: bool = False,
        shared_bias_std: float = 0,
        spelling_bias_std: float = 0,
        bias_position: int = 1,
        **sampling_options,
    ) -> None:
        self._recording, self._rng = recording, random.Random(seed)
        self._watermark = watermarks.parse_spec(watermark)
        self._sampling_params = SamplingParams(**sampling_options.pop("fields", {}), **sampling_options)
        self._response_cache: dict[str, Response] | None = {} if has_response_cache else None
        self._letter_indices: dict[tuple, dict[str, int]] = defaultdict(dict)
        self._seed, self._lock = seed, threading.Lock()
        self._biases, self._bias_position = None, bias_position
        if shared_bias_std or spelling_bias_std:
            rng = np.random.default_rng(seed)
            words, word_indices = np.unique(np.char.lower(recording.token_texts), return_inverse=True)
            self._biases = shared_bias_std * rng.normal(size=(26, len(words)))[:, word_indices]
            self._biases = (self._biases + spelling_bias_std * rng.normal(size=self._biases.shape)).astype("f4")

    def __call__(self, messages: Sequence[dict[str, str]]) -> str:
        with self._lock:
            return self.generate_responses([Prompt(messages, 1000, sampling_seed=self._rng.getrandbits(63))])[0].text

    def generate_responses(self, prompts: Sequence[Prompt]) -> list[Response]:
        lines_by_prompt = [self._build_lines(prompt) for prompt in prompts]
        lines = [line for prompt_lines in lines_by_prompt for line in prompt_lines or ()]
        top_logprob_count = max((prompt.top_logprobs for prompt in prompts), default=0)
        self._sample_steps([step for line in lines for step in line.format_steps], 0)
        self._sample_steps([line.word_step for line in lines], top_logprob_count)
        word_lists = self._sample_word_lists(
            [prompt for prompt in prompts if _contains_text(prompt, openings.INSTRUCTION)]
        )
        responses = []
        for prompt, prompt_lines in zip(prompts, lines_by_prompt, strict=True):
            if prompt_lines is not None:
                tokens = [token for line in prompt_lines for token in self._format_line(line)]
            else:
                tokens = next(word_lists) if _contains_text(prompt, openings.INSTRUCTION) else [self._sample_integer()]
            response = self._build_response(prompt, tokens or [Token("I am not sure.", ())])
            responses.append(
                response
                if self._response_cache is None
                else self._response_cache.setdefault(str(prompt.messages), response)
            )
        return responses

    def format_context(self, line_prefix: str, suffix: str) -> str:
        """Return the text that precedes a word, built from `line_prefix` and `suffix`. A watermark hashes it."""
        return f"{line_prefix} {' '.join(suffix)}"

    def _build_lines(self, prompt: Prompt) -> list[SimulatedLine] | None:
        """Return the response lines for a numbers or word choices `prompt`, or None for any other prompt."""
        text = "\n".join(message["content"] for message in prompt.messages)
        is_prompt_dependent = self._sampling_params.repetition_penalty != 1 or (
            self._watermark and self._watermark.mask == "all"
        )
        prompt_ids, response_ids = encode_text.__wrapped__(text if is_prompt_dependent else "\n"), []

        def create_step(prefix_length, logits, token_ids):
            return SamplingStep(self._create_state(prompt, prompt_ids, response_ids[:prefix_length]), logits, token_ids)

        if numbers.INSTRUCTION in text:
            # Digits are not recorded, so the logits after letters are used instead.
            sentence, table = prompt.messages[-1]["content"], self._recording.tables["single"]
            category_index = zlib.crc32(sentence[:-1].encode()) % len(table.logits)
            response_ids += encode_text(sentence)
            logits = table.logits[category_index, 0, int(sentence[-1]) % table.logits.shape[2]]
            return [SimulatedLine(sentence, create_step(None, logits, table.token_ids[category_index]))]
        instruction_offset = text.find(word_choices.INSTRUCTION)
        if instruction_offset < 0:
            return None
        *_, last_example = EXAMPLE_RESPONSE_REGEX.finditer(text, instruction_offset)
        matches = list(REQUEST_LINE_REGEX.finditer(text, last_example.end()))
        if not matches or len(matches) > self._recording.max_line_count:
            return []
        example_text, lines = CONSTANT_EXAMPLE_REGEX.sub("", text[instruction_offset : matches[0].start()], 1), []
        is_capitalized, example_hash = example_text.split()[-1][0].isupper(), zlib.crc32(example_text.encode())
        for index, match in enumerate(matches):
            number_prefix, line_prefix, label, category_name, suffix = match.groups("")
            suffix = suffix[::2]
            table_name = TABLE_NAMES[len(suffix) > 1, is_capitalized]
            draw_hash = zlib.crc32(number_prefix.encode(), example_hash)
            logits, token_ids, format_probability = self._get_logits(
                table_name, category_name, line_prefix[1:], label, suffix, draw_hash
            )
            line_text = "\n" * bool(index) + number_prefix + self.format_context(line_prefix, suffix)
            line_start = len(response_ids)
            response_ids += encode_text(line_text)
            lines.append(SimulatedLine(line_text, create_step(None, logits, token_ids)))
            # A watermark also affects whether the category and the suffix's first letter are copied correctly.
            line_prefix_end = line_start + len(
                encode_text(line_text[: line_text.index(line_prefix) + len(line_prefix)])
            )
            prefix_lengths = (line_prefix_end - 3, line_prefix_end) if self._watermark else (line_prefix_end,)
            for prefix_length in prefix_lengths if format_probability < 1 else ():
                step_probability = format_probability ** (1 / len(prefix_lengths))
                format_logits = np.array([10 + np.log(step_probability / (1 - step_probability)), 10], "f4")
                lines[-1].format_steps.append(
                    create_step(prefix_length, format_logits, np.array([response_ids[prefix_length], 0]))
                )
            response_ids.append(0)
        return lines

    def _create_state(self, prompt: Prompt, prompt_ids: Sequence[int], response_ids: list[int]) -> SequenceState:
        return SequenceState(prompt_ids, response_ids, self._sampling_params, self._watermark, prompt.sampling_seed)

    def _get_logits(self, table_name, category_name, unlabeled_line_prefix, label, suffix, draw_hash):
        table = self._recording.tables[table_name]
        category_index = word_choices.CATEGORIES.index(category_name) % len(table.logits)
        draw_index = draw_hash % table.logits.shape[1]
        logits_by_letter = table.logits[category_index, draw_index]
        if len(suffix) > 1:
            logits_by_label = logits_by_letter[SECOND_LAST_LETTER_COUNT:]
            logits = logits_by_letter[
                self._get_letter_index((unlabeled_line_prefix, suffix[-1]), suffix[-2], SECOND_LAST_LETTER_COUNT)
            ]
            label_index = self._get_letter_index(
                (unlabeled_line_prefix, suffix[-1], "label"), label, len(logits_by_label)
            )
            logits = logits + (logits_by_label[label_index] - logits_by_label.sum(0) / len(logits_by_label))
        else:
            logits = logits_by_letter[self._get_letter_index((unlabeled_line_prefix,), suffix, len(logits_by_letter))]
        if self._biases is not None:
            logits = (
                logits
                + self._biases[
                    ord(suffix[-min(self._bias_position, len(suffix))]) - ord("A"), table.token_ids[category_index]
                ]
            )
        return logits, table.token_ids[category_index], float(table.format_probabilities[category_index, draw_index])

    def _get_letter_index(self, scope: tuple, letter: str, letter_count: int) -> int:
        """Map `letter` to an index below `letter_count`, consecutively per `scope` from a seeded offset."""
        indices = self._letter_indices[scope]
        if letter not in indices:
            indices[letter] = (zlib.crc32(f"{self._seed}{scope}".encode()) + len(indices)) % letter_count
        return indices[letter]

    def _sample_steps(self, steps: Sequence[SamplingStep], top_logprob_count: int) -> None:
        if not steps:
            return
        logits = torch.from_numpy(np.array([step.logits for step in steps]))
        candidate_ids = torch.from_numpy(np.array([step.token_ids for step in steps]))
        token_ids, logprobs = sampler.sample_next_tokens(
            logits,
            [step.sequence for step in steps],
            VOCABULARY_SIZE,
            candidate_ids,
            return_logprobs=top_logprob_count > 0,
        )
        for step, token_id in zip(steps, token_ids.tolist(), strict=True):
            step.token_id = token_id
        if logprobs is not None:
            top_logprobs, column_indices = logprobs.topk(min(top_logprob_count, logprobs.shape[1]))
            for step, top_token_ids, row_logprobs in zip(
                steps, candidate_ids.gather(1, column_indices).tolist(), top_logprobs.tolist(), strict=True
            ):
                step.top_logprobs = [
                    (self._recording.token_texts[token_id], logprob)
                    for token_id, logprob in zip(top_token_ids, row_logprobs, strict=True)
                ]

    def _sample_word_lists(self, prompts: Sequence[Prompt]):
        """Sample an unconstrained word list per prompt. The hash of each word selects the next word's distribution."""
        table = self._recording.word_list_table
        states = [self._create_state(prompt, encode_text("\n"), []) for prompt in prompts]
        for _ in range(WORD_LIST_LENGTH if prompts else 0):
            response_hashes = [zlib.crc32(str(state.response[-1:]).encode()) for state in states]
            cell_indices = [
                divmod(response_hash % table.format_probabilities.size, table.logits.shape[1])
                for response_hash in response_hashes
            ]
            steps = [
                SamplingStep(state, table.logits[category_index, draw_index, 0], table.token_ids[category_index])
                for state, (category_index, draw_index) in zip(states, cell_indices, strict=True)
            ]
            self._sample_steps(steps, 0)
            for step in steps:
                step.sequence.response.append(step.token_id)
        return ([Token(self._recording.token_texts[token_id], ()) for token_id in state.response] for state in states)

    def _sample_integer(self) -> Token:
        logits = INTEGER_LOGITS + np.random.default_rng(zlib.crc32(self._recording.name.encode())).normal(size=100)
        return Token(str(self._rng.choices(range(1, 101), np.exp(logits))[0]), ())

    def _format_line(self, line: SimulatedLine) -> list[Token]:
        if any(step.token_id != step.token_ids[0] for step in line.format_steps):
            return [Token(re.sub(r"[A-Z] .*", "The next one is a random thing from the box", line.text), ())]
        step = line.word_step
        return [Token(line.text, ()), Token(self._recording.token_texts[step.token_id], step.top_logprobs)]

    def _build_response(self, prompt: Prompt, tokens: list[Token]) -> Response:
        text = "".join(token.text for token in tokens)
        # A token has about three characters, and a chat template adds five tokens to a message.
        input_token_count = sum(len(message["content"]) // 3 + 5 for message in prompt.messages)
        return Response(
            text,
            input_tokens=input_token_count,
            output_tokens=len(text) // 3,
            tokens=tokens if prompt.top_logprobs else (),
            model=self._recording.name,
        )


def _contains_text(prompt: Prompt, text: str) -> bool:
    return any(text in message["content"] for message in prompt.messages)


class Router:
    """Routes each request to a uniformly sampled element of `models`."""

    def __init__(self, models: Sequence[SimulatedModel], seed: int = 0) -> None:
        self._models, self._rng = models, random.Random(seed)

    def __call__(self, messages: Sequence[dict[str, str]]) -> str:
        return self._rng.choice(self._models)(messages)

    def generate_responses(self, prompts: Sequence[Prompt]) -> list[Response]:
        selected_models = [self._rng.choice(self._models) for _ in prompts]
        response_iterators = {
            model: iter(
                model.generate_responses(
                    [
                        prompt
                        for prompt, selected_model in zip(prompts, selected_models, strict=True)
                        if selected_model is model
                    ]
                )
            )
            for model in self._models
        }
        return [next(response_iterators[selected_model]) for selected_model in selected_models]
