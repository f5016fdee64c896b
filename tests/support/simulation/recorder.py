"""Records a real model's logits at the positions of the word choices in the text test.

Each draw is one real request with a forced response. Every letter of a line then has a branch: a copy of the tokens
that depend on the letter, evaluated in the same forward pass through an attention mask. All letters of a line share the
remaining context, so their differences are due to the letter alone. For a single-line request the branch is exact.
In a multi-line request it contains the remainder of the prompt's line and of the response's line, and other lines use
the original letter.
"""

import random

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from markprobe_api.probe_design import CONTEXT_SUFFIX_LETTERS
from markprobe_api.v1.audit_pb2 import AuditOptions
from markprobe_api.v1.evidence_pb2 import ChoiceLine, Sample, WordChoices
from markprobe_probe.experiments import word_choices
from markprobe_probe.experiments.base import ExperimentContext
from tests.support.simulation.recording import SECOND_LAST_LETTER_COUNT

LETTER_COUNTS = {"second_last": SECOND_LAST_LETTER_COUNT, "label": 4, "last": 12}
TOP_WORD_COUNT = 192
SEED = 2027
INITIAL_WORDS = (
    "blue", "apple", "tennis", "iron", "tiger", "carrot", "circle", "oak", "tea", "piano", "robin", "rose", "truck",
    "beef", "sword", "pepper", "hammer", "salmon", "June", "ant", "Mars", "silk", "joy", "ruby",
)  # fmt: skip


Branch = dict[int, int]
"""Maps ascending indices of the original sequence to replacement token IDs. The word follows the last index."""


class Recorder:
    """Evaluates forced responses and their branches on one causal model."""

    def __init__(self, model_name: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(model_name)
        self.model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32, attn_implementation="sdpa")
        self.context = ExperimentContext(AuditOptions(max_window=8), is_chat=bool(self.tokenizer.chat_template))
        self.token_texts = [self.tokenizer.decode(token_id) for token_id in range(len(self.tokenizer))]
        self.is_word = torch.tensor(
            [
                token_text[:1] == " " and len(token_text) > 2 and token_text[1:].isalpha()
                for token_text in self.token_texts
            ]
        )

    def _replace_letter(self, token_id: int, letter: str) -> int:
        return self.tokenizer(self.token_texts[token_id][:-1] + letter, add_special_tokens=False).input_ids[-1]

    def evaluate_request(self, spec: WordChoices, words: list[str], letters: list[dict[str, str]]):
        """Return each line's log-probability, and the hidden states of the line followed by those of its branches."""
        messages = word_choices.build_probe_request(Sample(word_choices=spec), self.context).request.messages
        text = messages[0]["content"]
        if self.context.is_chat:
            text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        prompt_length, spans = len(text), []
        for line_number, (line, word) in enumerate(zip(spec.lines, words, strict=True), 1):
            line_prefix = word_choices.format_line_prefix(line, word_choices.CATEGORIES[line.category_index], 8)
            number_prefix = f"{line_number}. " * (len(spec.lines) > 1)
            spans.append(
                (text.rindex(line_prefix, 0, prompt_length), len(text), len(text + number_prefix), len(line_prefix))
            )
            text += f"{number_prefix}{line_prefix} {' '.join(line.suffix)} {word}\n"
        encoding = self.tokenizer(text, add_special_tokens=False)
        token_ids, char_to_token = encoding.input_ids, encoding.char_to_token

        branches, line_ranges = [], []
        for line, line_letters, (prompt_offset, line_start_offset, response_offset, line_prefix_length) in zip(
            spec.lines, letters, spans, strict=True
        ):
            end_index = char_to_token(response_offset + line_prefix_length + 2 * len(line.suffix) + 1)
            line_ranges.append((char_to_token(line_start_offset), end_index))
            for position, candidate_letters in line_letters.items():
                offsets = (0, 0) if position == "label" else (line_prefix_length + 2, line_prefix_length + 1)
                prompt_index, start_index = (
                    char_to_token(prompt_offset + offsets[0]),
                    char_to_token(response_offset + offsets[1]),
                )
                indices = [*range(prompt_index, end_index)]
                if len(spec.lines) > 1:
                    prompt_end_index = char_to_token(text.index(")", prompt_offset)) + 2
                    indices = [*range(prompt_index, prompt_end_index), *range(start_index, end_index)]
                branches += [
                    {index: token_ids[index] for index in indices}
                    | {index: self._replace_letter(token_ids[index], letter) for index in (prompt_index, start_index)}
                    for letter in candidate_letters
                ]
        hidden_states, branch_hidden_states = self._run_forward_pass(token_ids, branches)

        lm_head, line_logprobs = self.model.get_output_embeddings(), []
        for start_index, end_index in line_ranges:
            logprobs = lm_head(hidden_states[start_index - 1 : end_index]).log_softmax(-1)
            prefix_logprob = logprobs[torch.arange(end_index - start_index), token_ids[start_index:end_index]].sum()
            line_logprobs.append(float(prefix_logprob + logprobs[-1, : len(self.is_word)][self.is_word].logsumexp(0)))
        line_hidden_states = hidden_states[[end_index - 1 for _, end_index in line_ranges], None]
        return line_logprobs, torch.cat(
            [line_hidden_states, branch_hidden_states.unflatten(0, (len(spec.lines), -1))], 1
        )

    def _run_forward_pass(self, token_ids: list[int], branches: list[Branch]) -> tuple[torch.Tensor, torch.Tensor]:
        token_count = len(token_ids) + sum(map(len, branches))
        attention_mask = torch.ones(token_count, token_count, dtype=torch.bool).tril()
        all_token_ids, positions, last_indices = list(token_ids), list(range(len(token_ids))), []
        for branch in branches:
            branch_offset, indices = len(all_token_ids), list(branch)
            all_token_ids += branch.values()
            positions += indices
            branch_mask = attention_mask[branch_offset : len(all_token_ids)]
            branch_mask[:, :branch_offset] = torch.arange(branch_offset) < torch.tensor(indices)[:, None]
            branch_mask[:, indices] = False
            last_indices.append(len(all_token_ids) - 1)
        hidden_states = self.model.base_model(
            input_ids=torch.tensor([all_token_ids]),
            position_ids=torch.tensor([positions]),
            attention_mask=torch.zeros(token_count, token_count).masked_fill(~attention_mask, -1e30)[None, None],
            use_cache=False,
        ).last_hidden_state[0]
        return hidden_states[: len(token_ids)], hidden_states[last_indices]


@torch.inference_mode()
def record_model(model_name: str, line_count: int, category_count: int, draw_count: int) -> dict[str, np.ndarray]:
    """Record the logits of `model_name`, and return the arrays that `read_recording` reads."""
    recorder, rng = Recorder(model_name), random.Random(SEED)
    lm_head = recorder.model.get_output_embeddings()
    category_indices = range(category_count)
    alphabets = ["".join(rng.sample(CONTEXT_SUFFIX_LETTERS, len(CONTEXT_SUFFIX_LETTERS))) for _ in category_indices]
    template_ids = [rng.randrange(word_choices.TEMPLATE_COUNT) for _ in category_indices]
    # Earlier lines of a response end in words that were sampled in the previous draw.
    words, arrays = list(INITIAL_WORDS), {}
    for design, is_capitalized in (("pair", False), ("single", False), ("capitalized", True)):
        positions = ("second_last", "label") if design == "pair" else ("last",)
        hidden_states, line_probabilities = [[] for _ in category_indices], [[] for _ in category_indices]
        for _ in range(draw_count):
            category_order = rng.sample(category_indices, category_count)
            for start_index in range(0, category_count, line_count):
                batch_category_indices = category_order[start_index : start_index + line_count]
                lines = [
                    ChoiceLine(
                        category_index=category_index,
                        template_id=template_ids[category_index],
                        label=alphabets[category_index][-1],
                        suffix=alphabets[category_index][-3:-1] if design == "pair" else alphabets[category_index][-2],
                    )
                    for category_index in batch_category_indices
                ]
                spec = WordChoices(lines=lines, capitalized=is_capitalized, example_seed=rng.getrandbits(32))
                letters = [
                    {
                        position: alphabets[category_index][SECOND_LAST_LETTER_COUNT * (position == "label") :][
                            : LETTER_COUNTS[position]
                        ]
                        for position in positions
                    }
                    for category_index in batch_category_indices
                ]
                forced_words = [
                    words[category_index].capitalize() if is_capitalized else words[category_index].lower()
                    for category_index in batch_category_indices
                ]
                for category_index, line_logprob, category_states in zip(
                    batch_category_indices, *recorder.evaluate_request(spec, forced_words, letters), strict=True
                ):
                    hidden_states[category_index].append(category_states)
                    line_probabilities[category_index].append(np.exp(line_logprob))
                    weights = lm_head(category_states[0]).softmax(-1)[: len(recorder.token_texts)] * recorder.is_word
                    words[category_index] = rng.choices(recorder.token_texts, weights.tolist())[0].strip()
            print(design, flush=True)
        top_token_ids, logits = [], []
        for category_states in map(torch.stack, hidden_states):
            mean_probabilities = (
                lm_head(category_states[:, 0]).softmax(-1).mean(0)[: len(recorder.token_texts)] * recorder.is_word
            )
            top_token_ids.append(mean_probabilities.topk(TOP_WORD_COUNT).indices)
            logits.append(category_states[:, 1:] @ lm_head.weight[top_token_ids[-1]].T)
        logits = torch.stack(logits)
        arrays[f"{design}_logits"] = (logits - logits.amax((1, 2, 3), keepdim=True) + 10).numpy().astype("f2")
        arrays[f"{design}_words"] = np.array(
            [[recorder.token_texts[token_id].strip() for token_id in row] for row in top_token_ids]
        )
        arrays[f"{design}_format_probabilities"] = np.array(line_probabilities, "f2")
    return {**arrays, "letters": np.array(alphabets), "line_count": np.array(line_count)}
