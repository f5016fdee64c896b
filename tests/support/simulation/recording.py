"""The logits that a simulated model samples from, and the open-weight models whose logits the benchmarks replay."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

RECORDING_DIRECTORY = Path(__file__).parents[3] / ".local" / "recordings"
DESIGNS = ("pair", "single", "capitalized")
"""The recorded tables: a two-letter suffix, a one-letter suffix, and a one-letter suffix with capitalized examples.

The table `capitalized pair` is not recorded: it has the logits of `pair`, with capitalized tokens.
"""
MAX_LINE_COUNT = 8
SECOND_LAST_LETTER_COUNT = 6
"""The number of second-last letters that precede the labels on the letter axis of the table `pair`."""


class RecordingSize(NamedTuple):
    line_count: int
    """The number of lines in a recorded request."""
    category_count: int
    draw_count: int


RECORDING_SIZES = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": RecordingSize(1, 8, 8),
    "HuggingFaceTB/SmolLM2-360M-Instruct": RecordingSize(8, 16, 8),
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": RecordingSize(8, 16, 6),
    "openai-community/gpt2": RecordingSize(1, 4, 8),
    "distilbert/distilgpt2": RecordingSize(1, 4, 8),
}


class LogitTable(NamedTuple):
    """The logits of one design. A draw is one recorded request, with a distinct example, line order and history."""

    logits: NDArray[np.float32]
    """The logits, with shape [categories, draws, letters, words]."""
    token_ids: NDArray[np.int64]
    """Indices into `Recording.token_texts`, with shape [categories, words]."""
    format_probabilities: NDArray[np.float32]
    """The probability that a line has the requested format at temperature 1, with shape [categories, draws]."""


@dataclass(frozen=True, eq=False)
class Recording:
    name: str
    max_line_count: int
    """A request with more than `max_line_count` lines produces an unusable response."""
    token_texts: list[str]
    tables: dict[str, LogitTable]
    word_list_table: LogitTable
    """The logits for unconstrained word lists."""


def read_recording(path: Path, name: str) -> Recording:
    """Read the recording `name` from `path`, which contains the arrays that `record_model` returns."""
    with np.load(path) as arrays:
        words_by_table = [*(arrays[f"{design}_words"] for design in DESIGNS), np.char.capitalize(arrays["pair_words"])]
        words, token_ids = np.unique(words_by_table, return_inverse=True)
        *token_ids_by_design, capitalized_ids = token_ids.reshape(len(words_by_table), *arrays["pair_words"].shape)
        tables = {
            design: LogitTable(
                arrays[f"{design}_logits"].astype("f4"),
                table_token_ids,
                arrays[f"{design}_format_probabilities"].astype("f4"),
            )
            for design, table_token_ids in zip(DESIGNS, token_ids_by_design, strict=True)
        }
        tables["capitalized pair"] = tables["pair"]._replace(token_ids=capitalized_ids)
        # Word lists are not recorded. Their entropy exceeds that of one category, so halved logits approximate them.
        word_list_table = tables["single"]._replace(logits=tables["single"].logits / 2)
        # Format errors accumulate in a live response, so `max_line_count` is limited to `MAX_LINE_COUNT`.
        max_line_count = min(int(arrays["line_count"]), MAX_LINE_COUNT)
        return Recording(name, max_line_count, [f" {word}" for word in words], tables, word_list_table)


@cache
def load_recording(model_name: str) -> Recording:
    """Return the recording of `model_name`, a key of `RECORDING_SIZES`. The recording is created on first use.

    The GPT-2 models rarely generate the requested line format, so their `format_probabilities` are set to 1.
    """
    path = RECORDING_DIRECTORY / f"{model_name.split('/')[1]}.npz"
    if not path.exists():
        from tests.support.simulation.recorder import record_model

        RECORDING_DIRECTORY.mkdir(parents=True, exist_ok=True)
        np.savez_compressed(
            partial_path := path.with_suffix(".partial.npz"), **record_model(model_name, *RECORDING_SIZES[model_name])
        )
        partial_path.replace(path)
    recording = read_recording(path, model_name)
    for table in recording.tables.values() if "gpt2" in model_name else ():
        table.format_probabilities[:] = 1
    return recording
