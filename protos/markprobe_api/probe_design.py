"""The alphabets and corpus sizes that the probe's prompts and the analysis plan share."""

CONTEXT_SUFFIX_LETTERS = "CDEFHJKLMNQSTUVXYZ"
"""The alphabet of the context suffixes and labels of `word_choices`.

No letter is an English word or occurs in a few-shot example.
"""
CATEGORY_COUNT = 40
"""The number of values of `ChoiceLine.category_index`."""
CONTAINER_COUNT = 8
"""`ChoiceLine.template_id % CONTAINER_COUNT` selects the container noun (such as `box`) before the context suffix.

The quotient selects the other words.
"""
SENTENCE_COUNT = 10
"""The number of distinct sentences in the `numbers` experiment."""
PREFIX_COUNT = 140
"""The number of prefixes in the built-in corpus."""
FINAL_WORD_IDS, STEM_WORD_IDS, LETTER_WORD_IDS = range(2), range(2, 9), range(9, 33)
"""The values of `Logits.suffix_word_ids`: two synonyms, a phrase that can precede them, and capital letters."""
