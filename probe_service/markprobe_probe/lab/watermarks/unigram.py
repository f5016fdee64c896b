"""The Unigram watermark of Zhao et al. (2023): one green list for every context."""

from pydantic import Field

from markprobe_probe.lab.watermarks.base import Context
from markprobe_probe.lab.watermarks.kgw import KGW


class Unigram(KGW):
    """KGW with an empty context."""

    gamma: float = Field(default=0.5, gt=0, lt=1)
    window: int = Field(default=0, ge=0, le=0)

    def hash_context(self, context: Context) -> int:
        return self.key
