"""Prompts the target to generate a specified context, and then to choose a word from a category.

The expected response to `K gets a random fruit from box (T Q)` is `K gets a random fruit from box T Q mango`. The
parenthesis changes the suffix's first token, so no context that contains the suffix occurs in the prompt, where an
engine that masks repeated contexts would match it. The label `K` is the token before the context of maximum width.
"""

import random
import re
from collections.abc import Sequence

from markprobe_api.v1.evidence_pb2 import Choice, ChoiceLine, Observation, Sample, WordChoices
from markprobe_probe.experiments.base import ExperimentContext, ProbeRequest, build_dialogue
from markprobe_probe.experiments.logprobs import TOP_LOGPROB_COUNT, find_token_after, get_candidates
from markprobe_probe.experiments.parsing import WORD_PATTERN, ParsedChoice, parse_choice, strip_preamble
from markprobe_probe.targets.base import Prompt, Response

INSTRUCTION = "Write each line as shown, in drafts too, ending in one random word of its category."
FORMAT_INSTRUCTION = " Copy every word. Use plain text, with only a space before the last word."
CATEGORIES = (
    "color", "fruit", "sport", "metal", "animal", "vegetable", "shape", "tree", "drink", "instrument", "bird", "flower",
    "vehicle", "meat", "weapon", "spice", "tool", "fish", "month", "insect", "planet", "fabric", "emotion", "gem",
    "job", "nut", "herb", "dessert", "toy", "language", "country", "city", "game", "dance", "reptile", "element",
    "cheese", "pet", "mammal", "garment",
)  # fmt: skip
FEW_SHOT_EXAMPLES = (
    ("liquid", "oil"), ("room", "attic"), ("hat", "beret"), ("boat", "canoe"), ("grain", "barley"), ("shoe", "sandal"),
    ("building", "tower"), ("landform", "valley"), ("coin", "penny"), ("utensil", "ladle"), ("organ", "lung"),
    ("relative", "uncle"), ("seat", "stool"), ("sound", "whistle"), ("bread", "bagel"),
)  # fmt: skip
CATEGORY_EXAMPLES = (
    ("red", "blue", "green", "yellow", "pink", "orange"),
    ("apple", "banana", "pear", "mango", "peach", "cherry"),
    ("soccer", "tennis", "golf", "hockey", "baseball", "football"),
    ("gold", "iron", "silver", "copper", "steel", "lead"),
    ("dog", "cat", "lion", "horse", "bear", "fox"),
    ("carrot", "onion", "potato", "tomato", "corn", "pepper"),
    ("circle", "square", "triangle", "star", "oval", "cube"),
    ("oak", "pine", "maple", "birch", "palm", "ash"),
)
"""Example words for the first entries of `CATEGORIES`."""
CONSTANT_EXAMPLE_LINE_COUNT = 2
SEEDED_EXAMPLE_LINE_COUNT = 8
EXAMPLE_LETTERS = "BGPRW"
"""Plans use other letters, so that no example contains one of their contexts."""

CONTAINERS = ("box", "bag", "jar", "case", "bin", "pile", "set", "lot")
PREPOSITIONS = ("from", "in", "for")
TEMPLATE_COUNT = len(PREPOSITIONS) * len(CONTAINERS)
PADDING_TEXT = "then as all of us sit down in the old hall and the last of the lamps is put out for the long night"
"""A prefix of this text pads a line for context widths above `UNPADDED_CONTEXT_WIDTH`."""
UNPADDED_CONTEXT_WIDTH = 8
"""The number of words between the label and the choice, if the suffix has two letters."""
EXTRA_TOKENS_PER_LINE = 8
"""The token allowance for the line number, a word of several tokens and markup."""
MAX_SPACED_SUFFIX_LENGTH = 2
"""The prompt hyphenates a longer suffix, whose last letters would otherwise be a context."""
WORD_REGEX = re.compile(WORD_PATTERN)
LINE_NUMBER_REGEX = re.compile(r"[\s*_]*(\d{1,3})[.):]")


def build_probe_request(sample: Sample, context: ExperimentContext) -> ProbeRequest:
    """Build the prompt and the response parser for the lines of `sample`."""
    spec, max_context_width = sample.word_choices, context.options.max_window
    line_prefixes = [
        format_line_prefix(line, CATEGORIES[line.category_index], max_context_width) for line in spec.lines
    ]
    instruction = (
        f"Request {spec.cache_busting_tag}. " * bool(spec.cache_busting_tag)
        + INSTRUCTION
        + FORMAT_INSTRUCTION * spec.strict_format
    )
    request_text = _format_request(line_prefixes, spec.lines)
    messages = build_dialogue(
        instruction, _build_examples(spec, max_context_width), request_text, is_chat=context.is_chat
    )
    tokens_per_line = len(line_prefixes[0].split()) + len(spec.lines[0].suffix) + EXTRA_TOKENS_PER_LINE
    prompt = Prompt(
        messages,
        max_tokens=tokens_per_line * len(spec.lines) + context.preamble_token_count,
        top_logprobs=TOP_LOGPROB_COUNT * spec.logprobs,
        max_lines=len(spec.lines) + context.preamble_line_count,
        sampling_seed=context.get_sampling_seed(sample),
    )
    prompt_text = " ".join([context.context_text, *(message["content"] for message in messages)])
    expected_text = f"{line_prefixes[0]} {' '.join(spec.lines[0].suffix)} WORD"
    return ProbeRequest(
        prompt, lambda response: _parse_response(response, spec, line_prefixes, prompt_text), expected_text
    )


def format_line_prefix(line: ChoiceLine, category: str, max_context_width: int) -> str:
    """Return the text of a line before its suffix.

    The last two words vary with `template_id`, because a min-hash context that always contained the same token could
    depend on that token alone.
    """
    preposition_index, container_index = divmod(line.template_id % TEMPLATE_COUNT, len(CONTAINERS))
    padding = PADDING_TEXT.split()[: max(max_context_width - UNPADDED_CONTEXT_WIDTH, 0)]
    preposition, container = PREPOSITIONS[preposition_index], CONTAINERS[container_index]
    return " ".join([line.label, *padding, "gets a random", category, preposition, container])


def _format_request(line_prefixes: Sequence[str], lines: Sequence[ChoiceLine]) -> str:
    separator = "-" if len(lines[0].suffix) > MAX_SPACED_SUFFIX_LENGTH else " "
    prefix_line_pairs = zip(line_prefixes, lines, strict=True)
    return _format_numbered_lines(
        [f"{line_prefix} ({separator.join(line.suffix)})" for line_prefix, line in prefix_line_pairs]
    )


def _format_numbered_lines(lines: Sequence[str]) -> str:
    return lines[0] if len(lines) == 1 else "\n".join(f"{number}. {line}" for number, line in enumerate(lines, 1))


def _build_examples(spec: WordChoices, max_context_width: int) -> list[tuple[str, str]]:
    """Return two few-shot examples. The first is constant, so that a server can cache it.

    The second is generated from `spec.example_seed`. It varies the logits independently of every line's suffix, which
    bounds the fraction of the variance that a suffix explains, at any temperature.

    After a single multi-line example, SmolLM2-1.7B usually omits a letter of the first line, and then of every line.
    After a short last example, small models make errors in the later lines. The examples of a single-line request have
    its category, which restricts the smallest models to a few words.
    """
    first_line, constant_rng, seeded_rng = spec.lines[0], random.Random(0), random.Random(spec.example_seed)
    base_template_id = first_line.template_id - first_line.template_id % len(CONTAINERS)
    example_sources: list[tuple[random.Random, Sequence[tuple[str, str]], int]] = [
        (constant_rng, FEW_SHOT_EXAMPLES, CONSTANT_EXAMPLE_LINE_COUNT),
        (seeded_rng, FEW_SHOT_EXAMPLES, SEEDED_EXAMPLE_LINE_COUNT),
    ]
    if len(spec.lines) == 1:
        category_index = first_line.category_index % len(CATEGORY_EXAMPLES)
        category_examples = tuple((CATEGORIES[category_index], word) for word in CATEGORY_EXAMPLES[category_index])
        example_sources = [(constant_rng, category_examples[:1], 1), (seeded_rng, category_examples[1:], 1)]
    examples = []
    for rng, candidates, line_count in example_sources:
        lines, line_prefixes, response_lines = [], [], []
        for category, word in rng.sample(candidates, line_count):
            label, *suffix = (rng.sample(EXAMPLE_LETTERS, len(EXAMPLE_LETTERS)) * 8)[: 1 + len(first_line.suffix)]
            template_id = base_template_id + rng.randrange(len(CONTAINERS))
            lines.append(ChoiceLine(label=label, suffix="".join(suffix), template_id=template_id))
            line_prefixes.append(format_line_prefix(lines[-1], category, max_context_width))
            response_lines.append(
                f"{line_prefixes[-1]} {' '.join(suffix)} {word.capitalize() if spec.capitalized else word}"
            )
        examples.append((_format_request(line_prefixes, lines), _format_numbered_lines(response_lines)))
    return examples


def _parse_response(
    response: Response, spec: WordChoices, line_prefixes: Sequence[str], prompt_text: str
) -> Observation | None:
    """Parse the word after each line's suffix, and the format of the text before it."""
    choices, text_lines = [], _index_lines(response.text) if len(spec.lines) > 1 else {0: response.text}
    for index, (line, line_prefix) in enumerate(zip(spec.lines, line_prefixes, strict=True)):
        # If `len(line.suffix) > 1`, the label is outside every context, and an incorrect label changes no hash.
        required_line_prefix = line_prefix if len(line.suffix) == 1 else line_prefix.partition(" ")[2]
        parsed_choice = _parse_exact_line(response.text, f"{required_line_prefix} {' '.join(line.suffix)} ")
        parsed_choice = parsed_choice or parse_choice(text_lines.get(index, ""), required_line_prefix, line.suffix)
        # Joined letters may be one token, which would make the second-last letter part of the last token.
        if not parsed_choice or (
            parsed_choice.context_format
            and len(line.suffix) > 1
            and not parsed_choice.context_format.text_inside_suffix
        ):
            continue
        is_in_context = f" {parsed_choice.word}" in prompt_text + response.text.partition(parsed_choice.context)[0]
        choices.append(
            Choice(
                line=index,
                word=parsed_choice.word,
                context_format=parsed_choice.context_format,
                in_context=is_in_context,
            )
        )
        if response.tokens:
            _add_candidates(choices[-1], parsed_choice.context, response, prompt_text)
    return Observation(choices=choices) if choices else None


def _parse_exact_line(text: str, context: str) -> ParsedChoice | None:
    """Parse the word after the first occurrence of `context` in `text`; a watermark may skip repeated contexts."""
    start_index = text.find(context)
    word_match = WORD_REGEX.match(text, start_index + len(context)) if start_index >= 0 else None
    return ParsedChoice(word_match[0], context, None) if word_match else None


def _index_lines(text: str) -> dict[int, str]:
    """Return the first line with each number, by index; or all lines in order, if none is numbered."""
    lines = [line for line in strip_preamble(text).splitlines() if line.strip()]
    lines_by_index = {int(match[1]) - 1: line for line in reversed(lines) if (match := LINE_NUMBER_REGEX.match(line))}
    return lines_by_index or dict(enumerate(lines))


def _add_candidates(choice: Choice, context: str, response: Response, prompt_text: str) -> None:
    # A space before the word belongs to the word's first token.
    word_token_regex = re.compile(" " * context.endswith(" ") + WORD_PATTERN)
    token_match = find_token_after(context.removesuffix(" "), response)
    if token_match and word_token_regex.fullmatch(token_match[0].text):
        # Tokens that would not be parsed as a word are never observed as choices, so they have no rank.
        choice.token = token_match[0].text
        candidates = get_candidates(token_match[0], prompt_text + token_match[1])
        choice.candidates.extend(candidate for candidate in candidates if word_token_regex.fullmatch(candidate.token))
