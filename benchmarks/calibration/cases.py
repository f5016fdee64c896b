"""The targets of each study. Each `CaseFactory` draws a new key and new settings for every audit."""

from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random

SMALL_MODEL, MEDIUM_MODEL, LARGE_MODEL = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
ENDPOINT_REQUEST_LIMIT = 2_500
"""The default `max_requests` for a remote target."""


@dataclass(frozen=True)
class Case:
    """One target, and the audit's access to it. The audit receives none of the target's settings."""

    scheme: str | None = None
    settings: dict = field(default_factory=dict)
    access: str = "text"
    sampling: dict = field(default_factory=dict)
    simulation: dict = field(default_factory=dict)
    """Additional arguments of `SimulatedModel`."""
    is_routed: bool = False
    """Whether half of the requests are routed to a second model."""
    max_requests: int = ENDPOINT_REQUEST_LIMIT

    @property
    def watermark(self) -> str | None:
        options = ",".join(f"{name}={str(value).lower()}" for name, value in self.settings.items())
        return self.scheme and f"{self.scheme}:{options}"


CaseFactory = Callable[[Random], Case]


def define_case(
    scheme: str | None = None,
    *,
    access: str = "text",
    sampling: dict | None = None,
    simulation: dict | None = None,
    is_routed: bool = False,
    max_requests: int = ENDPOINT_REQUEST_LIMIT,
    **settings,
) -> CaseFactory:
    """Return a factory that draws a random element from each list value, and a uniform number from each tuple range."""

    def draw_case(rng: Random) -> Case:
        def draw_value(value):
            if isinstance(value, tuple):
                return rng.uniform(*value)
            return rng.choice(value) if isinstance(value, list) else value

        def draw_values(values: dict | None) -> dict:
            return {name: draw_value(value) for name, value in (values or {}).items()}

        key_setting = {"key": rng.getrandbits(31)} if scheme else {}
        return Case(
            scheme,
            key_setting | draw_values(settings),
            access,
            draw_values(sampling),
            draw_values(simulation),
            is_routed,
            max_requests,
        )

    return draw_case


def mix_cases(*factories: CaseFactory) -> CaseFactory:
    """Return a factory that calls one of `factories`, selected uniformly at random."""
    return lambda rng: rng.choice(factories)(rng)


def define_production_cases(**options) -> dict[str, CaseFactory]:
    """Return the sampling schemes that inference engines implement, with every combination of their options."""
    options = {"hash_prompt": [False, True], "skip": [0, 4], "mask": ["none", "reply", "all"]} | options
    return {
        "Gumbel": define_case("gumbel", **options),
        "Dual key": mix_cases(
            define_case("dual-gumbel", **options), define_case("dual-gumbel", coin="window", share=0.5, **options)
        ),
        "SynthID": define_case("synthid", **options),
    }


def mix_production_cases(**options) -> CaseFactory:
    return mix_cases(*define_production_cases(**options).values())


TYPICAL_TEMPERATURE_RANGE = {"temperature": (0.6, 1.3)}
POWER_CASES = {
    **define_production_cases(),
    "Those three, temperature 0.5": mix_production_cases(sampling={"temperature": 0.5}),
    "Those three, 40% of responses": mix_production_cases(response_fraction=0.4),
    "Those three, 40% of tokens": mix_production_cases(token_fraction=0.4),
    "Those three, width 2 to 8": mix_production_cases(window=[2, 3, 5, 6, 7, 8]),
    "Those three, width 1": mix_production_cases(window=1, mask=["none", "reply"]),
    "textGrain": mix_cases(define_case("textgrain"), define_case("textgrain", blocks=4, columns=4)),
    "DiPmark, α = 0.45": define_case("dipmark"),
    "Min-hash of 4, δ = 4": define_case("kgw", delta=4, window=4, hashing="min"),
    "Selfhash of 4, δ = 4": define_case("kgw-selfhash", delta=4, window=4),
    "KGW δ = 2, width 2 to 4": define_case("kgw", gamma=[0.25, 0.5], window=[2, 3, 4], hashing=["ordered", "sum"]),
    "KGW δ = 2, width 1": define_case("kgw", gamma=[0.25, 0.5], order=["before", "after"]),
    "KGW δ = 4, width 1": define_case("kgw", delta=4),
    "Unwatermarked": define_case(sampling=TYPICAL_TEMPERATURE_RANGE),
    "Unwatermarked, bias 0.5 shared and 0.25 specific": define_case(
        sampling=TYPICAL_TEMPERATURE_RANGE, simulation={"shared_bias_std": 0.5, "spelling_bias_std": 0.25}
    ),
}
ADDITIONAL_CASES = {
    "Those three, logprobs": mix_production_cases(access="logprobs"),
    "KGW δ = 2, width 1, logprobs": define_case("kgw", access="logprobs"),
    "KGW δ = 2, temperature 0.3 to 0.7": define_case("kgw", window=[1, 4], sampling={"temperature": (0.3, 0.7)}),
    "TextSeal2": define_case("textseal2"),
    "Inverse transform": define_case("its"),
    "Fixed sequence of 256, Gumbel": define_case("fixed"),
    "Fixed sequence of 256, inverse transform": define_case("fixed-its"),
    "DiPmark, α = 0.2": define_case("dipmark", alpha=0.2),
    "Skip-hash of 4, δ = 2": define_case("kgw", window=4, hashing="skip"),
    "Gumbel, 25% of responses": define_case("gumbel", response_fraction=0.25),
    "Unwatermarked, logprobs": define_case(access="logprobs", sampling=TYPICAL_TEMPERATURE_RANGE),
}
"""Schemes that `not_detected` does not have to rule out, and audits with log-probabilities."""

FULL_TEMPERATURE_RANGE = {"temperature": (0.3, 1.3)}
FALSE_POSITIVE_CASES = {
    "Real models": mix_cases(
        define_case(sampling=FULL_TEMPERATURE_RANGE),
        define_case(sampling=FULL_TEMPERATURE_RANGE | {"top_k": [5, 40]}),
        define_case(sampling=FULL_TEMPERATURE_RANGE | {"top_p": (0.5, 0.95)}),
        define_case(sampling=FULL_TEMPERATURE_RANGE | {"min_p": (0.02, 0.1), "repetition_penalty": (1.05, 1.5)}),
    ),
    "With a bias on (last token, word)": mix_cases(
        *(
            define_case(
                sampling=FULL_TEMPERATURE_RANGE | {"top_p": [1, 1, 0.9]}, simulation={bias_name: [0.3, 0.5, 0.7, 0.7]}
            )
            for bias_name in ("shared_bias_std", "spelling_bias_std")
        )
    ),
}
CONFOUNDER_CASES = {
    row_name: mix_cases(*(define_case(access=access, **options) for access in ("text", "logprobs")))
    for row_name, options in {
        "Greedy decoding": {"sampling": {"temperature": 0}},
        "Pinned seed": {"sampling": {"seed": list(range(1000))}},
        "Response cache": {"simulation": {"has_response_cache": True}},
        "Word derived from the context suffix": {"simulation": {"shared_bias_std": (0.7, 3), "bias_position": 2}},
        "Router of two models": {"is_routed": True},
        "Temperature 0.3 to 1.3": {"sampling": FULL_TEMPERATURE_RANGE},
    }.items()
}
"""Half of these audits have access to log-probabilities."""
HOSTED_FALSE_POSITIVE_CASES = {"Hosted rows": define_case(sampling={"temperature": (0.3, 1)})}
HOSTED_CASES = {
    "Temperature 1": define_case(),
    "Temperature 1, limit of 120 requests": define_case(max_requests=120),
    "With Gumbel, dual key or SynthID": mix_production_cases(),
    "With textGrain": POWER_CASES["textGrain"],
    "With those three on 40%": mix_cases(
        *(POWER_CASES[f"Those three, 40% of {unit}"] for unit in ("responses", "tokens"))
    ),
    "With KGW δ = 2, width 1 to 4": define_case("kgw", gamma=[0.25, 0.5], window=[1, 1, 2, 4]),
}

SCHEME_CASES = {
    **define_production_cases(window=[2, 3, 4, 5, 6], mask=["none", "reply"]),
    "KGW": define_case("kgw", delta=[3, 4, 5], gamma=[0.25, 0.5], window=[2, 3, 4]),
    "textGrain": define_case("textgrain"),
    "DiPmark": define_case("dipmark"),
    "TextSeal2": define_case("textseal2", window=[2, 3, 4]),
}
FAMILIES_BY_SCHEME = {"gumbel": "gumbel", "dual-gumbel": "gumbel", "synthid": "tournament", "kgw": "red_green"}
"""The family of each scheme. For any other scheme, the expected family is `unknown`."""
