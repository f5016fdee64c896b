"""One module per watermark scheme. A spec such as `kgw:gamma=0.25,delta=2` selects a scheme and sets its options."""

from functools import lru_cache

from markprobe_api.errors import UsageError
from markprobe_probe.lab.requests import validate_settings
from markprobe_probe.lab.watermarks.base import Watermark
from markprobe_probe.lab.watermarks.custom import CustomProcessor, ProcessorFactory
from markprobe_probe.lab.watermarks.dipmark import DiPmark
from markprobe_probe.lab.watermarks.dual_gumbel import DualGumbel
from markprobe_probe.lab.watermarks.fixed import FixedGumbel
from markprobe_probe.lab.watermarks.gaussian import GaussianBias
from markprobe_probe.lab.watermarks.gumbel import Gumbel
from markprobe_probe.lab.watermarks.inverse_transform import FixedInverseTransform, InverseTransform
from markprobe_probe.lab.watermarks.kgw import KGW
from markprobe_probe.lab.watermarks.selfhash import SelfHash
from markprobe_probe.lab.watermarks.synthid import SynthID
from markprobe_probe.lab.watermarks.textgrain import TextGrain
from markprobe_probe.lab.watermarks.textseal2 import TextSeal2
from markprobe_probe.lab.watermarks.unigram import Unigram

NO_WATERMARK = "none"

SCHEMES: dict[str, type[Watermark]] = {
    "kgw": KGW,
    "unigram": Unigram,
    "gumbel": Gumbel,
    "dual-gumbel": DualGumbel,
    "synthid": SynthID,
    "fixed": FixedGumbel,
    "textseal2": TextSeal2,
    "textgrain": TextGrain,
    "dipmark": DiPmark,
    "its": InverseTransform,
    "fixed-its": FixedInverseTransform,
    "kgw-selfhash": SelfHash,
    "gaussian": GaussianBias,
}


@lru_cache(maxsize=256)
def parse_spec(spec: str | None) -> Watermark | None:
    """Parse a watermark spec. Returns None for an empty spec or `none`. Errors omit values, which may be keys."""
    if spec is None or spec.strip() in ("", NO_WATERMARK):
        return None
    name, _, option_list = (part.strip() for part in spec.partition(":"))
    if name not in SCHEMES:
        raise UsageError(f"watermark must be NAME or NAME:OPTION=VALUE,..., where NAME is one of {', '.join(SCHEMES)}.")
    options: dict[str, str] = {}
    for assignment in filter(str.strip, option_list.split(",")):
        option, separator, value = (part.strip() for part in assignment.partition("="))
        if not separator:
            raise UsageError(f"The options of the {name} watermark must be comma-separated OPTION=VALUE pairs.")
        if option in options:
            raise UsageError(f"The {name} watermark sets the option {option!r} twice.")
        options[option] = value
    return validate_settings(SCHEMES[name], options, f"The {name} watermark")


def register_processor(name: str, factory: ProcessorFactory) -> None:
    """Register a `LogitsProcessor` factory as the watermark `name`, for `hf/` targets in this process."""
    if name == NO_WATERMARK or not issubclass(SCHEMES.get(name, CustomProcessor), CustomProcessor):
        raise UsageError(f"The name {name!r} is reserved for a built-in watermark.")
    if not name or ":" in name or name != name.strip():
        raise UsageError(
            f"A watermark's name must be non-empty, with no colon or surrounding whitespace, got {name!r}."
        )
    SCHEMES[name] = type(name, (CustomProcessor,), {"factory": staticmethod(factory), "__module__": __name__})
    parse_spec.cache_clear()
