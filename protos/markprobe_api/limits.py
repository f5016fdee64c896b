"""Input size limits of the services."""

MAX_MESSAGE_BYTES = 16 * 2**20
MAX_RESPONSE_BYTES = 16 * 2**20
"""The maximum size of the decoded body of one HTTP response from a target."""
OVERRUN_TOKENS = 8_192
"""The budget margin for a response that may exceed its requested length."""
MAX_SAMPLES = 100_000
MAX_PREFIXES = 10_000
MAX_PROMPT_CHARACTERS = 32_000
"""The maximum length of a prefix, a prompt template and the stored text of a response."""
MAX_LABELS = 100
MAX_LABEL_CHARACTERS = 1_000
"""The maximum length of a label, a name and a stop reason."""
MAX_FILE_BYTES = 4 * 2**30
"""The maximum size of an uploaded export or logit array."""
MAX_TEXT_BYTES = 16 * 2**20
"""The maximum size of an uploaded file of integers."""
MAX_VARIANTS = 1_000
"""The maximum number of request variants in one coverage run."""
MAX_GROUP_TARGETS = 1_000
MAX_PAGE_SIZE = 10_000
MAX_NESTING_DEPTH = 64
"""The maximum nesting depth of request fields and the settings file."""
MAX_INTEGER_DIGITS = 100
"""The maximum digit count of an integer in request fields or the settings file."""
