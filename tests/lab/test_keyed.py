"""`keyed-z`: key files, null distributions, stopping rules and audits."""

import asyncio
import json
import random
import shutil

import numpy as np
import pytest
import torch
import transformers
from scipy import stats

import markprobe
from markprobe_analysis.methods.keyed import run_keyed_test
from markprobe_analysis.plan import Scheduler
from markprobe_analysis.plan.descriptive.keyed import evaluate_scores
from markprobe_api.errors import MarkprobeError, UsageError
from markprobe_api.settings import TargetSettings
from markprobe_api.v1.audit_pb2 import ACCESS_TEXT, AuditOptions, TargetInfo
from markprobe_api.v1.evidence_pb2 import KeyedScore, Observation
from markprobe_probe import keyed
from markprobe_probe.lab import key_file, scorers
from markprobe_probe.lab.watermarks import SynthID, synthid
from markprobe_probe.targets import open_target

KEY = 8675309123
CONFIG_BY_VARIANT = {
    "transformers-lefthash": transformers.WatermarkingConfig(bias=4.0, hashing_key=KEY, context_width=2),
    "transformers-selfhash": transformers.WatermarkingConfig(
        bias=4.0, hashing_key=KEY, context_width=3, seeding_scheme="selfhash"
    ),
    "transformers-synthid": transformers.SynthIDTextWatermarkingConfig(
        4, [654, 400, 836, 123, 340], sampling_table_size=2**12
    ),
}

# Each text was sampled from letters and digits by the named implementation, and each total is from its detector:
# vLLM 0.36.0, SGLang 1.0.1, and google-deepmind/synthid-text at addb4a1, whose g-values equal SGLang's.
VLLM_TEXT = "Once5f8ID3fjVRo6UJQkraLG90fv5JuSFm7XHc6ChhcbG3ejE6OJFRhSQXzk3Stk"
VLLM_DUAL_TEXT = "OncetNhg4ODNkyFTg8Rfe3Z4VLXKENLZcNSWp3BvHb4tW5z9bXWNdNIMiaOhRlpq"
VLLM_KEY_B_TEXT = "OnceZrlu7Eh14WbapE45C6Q0Puz7e4qhTneXQKJRGcloyNkmrKkwML8CMEr69TBt"
SGLANG_TEXT = "OncecNMuHVlWw5s1rzwHTkwgVpr8XUvnk1lGBbDPDBR9GYODRCP1o0iRuT7jDOnh"
SGLANG_DIGIT_KEY_TEXT = "OncevQ55AxIarZi2Ybeb3dSpkdQRIyFZXIy7jgYfkQw3Z4fOxGL0Qg5WnoOfm8W4"
SGLANG_DUAL_TEXT = "OncecoN9HPeen63Vwd4AdzPg1Jl3y3SxC3wmEmq2ajThsS7vH4sKfsoqcHEz4zu2"
SGLANG_SKEWED_DUAL_TEXT = "Once26tEEfSIfAtwJBDLN7islPf3vtm6hOYZeM0Gz1vv30pBhiDA9pdMTqKCGn6T"
DEEPMIND_TEXT = "9IzqSJBTLD0Q4hIRkdUamreJEtu44oZTI5tgfCzCE1jZhP3eXafkLE73sxkfBHIm"
DEEPMIND_SIGNED_KEYS_TEXT = "jIR2SGBTPK7BZRlRkmlaDr8ZEiup4lSGQ4pgmOeCt1YIus3rRBf3RQNtsxkfBHv9"
SGLANG_KEY = "f00dfacecafe1234"
DEEPMIND_KEYS = [654, 400, 836, 123, 340, 443, 597, 160, 57, 29]
ENGINE_CASES = [
    ("gumbel", {"key": KEY}, VLLM_TEXT, "vllm-gumbel", 268.672096),
    ("dual-gumbel", {"key": KEY}, VLLM_TEXT, "vllm-gumbel", 268.672096),
    ("gumbel", {"key": KEY}, VLLM_DUAL_TEXT, "vllm-dual-gumbel", 271.794124),
    ("gumbel", {"key": KEY}, VLLM_KEY_B_TEXT, "vllm-dual-gumbel", 284.584553),
    ("gumbel", {"key": int(SGLANG_KEY, 16)}, SGLANG_TEXT, "sglang-gumbel", 268.175721),
    ("gumbel", {"key": SGLANG_KEY}, SGLANG_TEXT, "sglang-gumbel", 268.175721),
    ("gumbel", {"key": f"0x{SGLANG_KEY.upper()}", "key_b": "1"}, SGLANG_TEXT, "sglang-gumbel", 268.175721),
    ("gumbel", {"key": "12345678"}, SGLANG_DIGIT_KEY_TEXT, "sglang-gumbel", 292.623837),
    ("dual-gumbel", {"key": SGLANG_KEY}, SGLANG_DUAL_TEXT, "sglang-gumbel", 174.250070),
    ("gumbel", {"key": SGLANG_KEY, "key_b": "99887766"}, SGLANG_DUAL_TEXT, "sglang-dual-gumbel", 281.865970),
    (
        "dual-gumbel",
        {"key": SGLANG_KEY, "key_b": 0x99887766, "share": 0.75},
        SGLANG_SKEWED_DUAL_TEXT,
        "sglang-dual-gumbel",
        279.057878,
    ),
    ("synthid", {"keys": DEEPMIND_KEYS}, DEEPMIND_TEXT, "deepmind-sglang-synthid", 42.0),
    ("synthid", {"keys": DEEPMIND_KEYS, "device": "cuda"}, DEEPMIND_TEXT, "deepmind-sglang-synthid", 42.0),
    ("synthid", {"keys": [-5, 2**63 - 1, 7, 99, 1234567]}, DEEPMIND_SIGNED_KEYS_TEXT, "deepmind-sglang-synthid", 42.8),
]


@pytest.fixture
def load_scorer(build_tiny_model, tmp_path):
    def load_scorer_from_text(text, file_name="key.toml", encoding="utf-8"):
        (tmp_path / file_name).write_text(text, encoding=encoding)
        return keyed.ResponseScorer(*key_file.read_key_file(tmp_path / file_name, build_tiny_model()[0]))

    return load_scorer_from_text


def compute_z_score(score):
    return run_keyed_test(score.total, score.null_mean, score.null_variance, score.tokens).statistic


@pytest.mark.parametrize(("scheme", "options", "text", "expected_variant", "expected_total"), ENGINE_CASES)
def test_score_and_variant_match_the_generating_engine(
    load_scorer, scheme, options, text, expected_variant, expected_total
):
    scorer = load_scorer(json.dumps({"scheme": scheme, **options}))
    result = evaluate_scores([scorer.score_text(text)], 0.001)
    assert (result.outcome, result.details["variant"], result.details["tokens"]) == ("found", expected_variant, 60)
    assert result.details["mean"] * 60 == pytest.approx(expected_total)
    assert expected_variant in result.summary


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"scheme": "gumbel", "key": int(SGLANG_KEY, 16)}, SGLANG_TEXT),
        ({"scheme": "synthid", "keys": DEEPMIND_KEYS}, DEEPMIND_TEXT),
        ({"scheme": "gumbel", "key": KEY}, VLLM_DUAL_TEXT),
    ],
    ids=["sglang-gumbel", "deepmind-synthid", "vllm-dual-key-declared-as-gumbel"],
)
def test_audit_detects_the_key_in_any_implementation_of_its_family(build_tiny_model, tmp_path, fields, text):
    (tmp_path / "key.json").write_text(json.dumps({**fields, "tokenizer": build_tiny_model()[0]}))
    report = markprobe.audit(lambda _messages: text, tests=["keyed-z"], key_file=tmp_path / "key.json", seed=1)
    assert report.test("keyed-z").outcome == "found"


@pytest.mark.parametrize("variant", CONFIG_BY_VARIANT)
def test_generation_config_detects_text_generated_by_transformers(build_tiny_model, tmp_path, variant):
    model_directory, model = build_tiny_model()
    shutil.copytree(model_directory, tmp_path, dirs_exist_ok=True)
    transformers.GenerationConfig(watermarking_config=CONFIG_BY_VARIANT[variant]).save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    # Non-ASCII bytes do not round-trip through text.
    suppressed_tokens = [
        token for token in range(260) if not (len(text := tokenizer.decode([token])) == 1 and text.isascii())
    ]

    def evaluate_generated_text(config):
        torch.manual_seed(0)
        options = {"do_sample": True, "top_k": 0, "suppress_tokens": suppressed_tokens, "max_new_tokens": 200}
        text = tokenizer.decode(model.generate(torch.tensor([[70, 71, 72]]), watermarking_config=config, **options)[0])
        scorer = keyed.ResponseScorer(*key_file.read_key_file(tmp_path / "generation_config.json", "unused"))
        return evaluate_scores([scorer.score_text(text)], 0.001)

    result = evaluate_generated_text(CONFIG_BY_VARIANT[variant])
    assert result.statistic > 6
    assert result.details["variant"] == variant
    assert evaluate_generated_text(None).statistic < 3.5


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires CUDA")
@pytest.mark.parametrize("seed", [0, 2**40 + 3])
def test_emulated_sampling_table_matches_cuda(seed):
    expected = synthid.generate_sampling_table(seed, 2**12, torch.device("cuda")).cpu()
    assert scorers.emulate_cuda_sampling_table(seed, 2**12).equal(expected)


def test_synthid_key_is_checked_for_both_device_types_unless_one_is_set(load_scorer):
    for device_field, expected in (("", ["cpu", "cuda", ""]), ("device='cuda'", ["cuda", ""])):
        score = load_scorer(f"scheme='synthid'\nkey={KEY}\n{device_field}").score_text(DEEPMIND_TEXT)
        assert [variant.device for variant in (score, *score.other_variants)] == expected


@pytest.mark.parametrize("keys", [tuple(range(1, 31)), (7, 7, 7, 7)], ids=["correlated", "repeated"])
def test_hash_synthid_null_variance_accounts_for_dependent_layers(keys):
    scorer, rng = scorers.HashSynthIDScorer(SynthID(keys=keys, window=1)), random.Random(0)
    total_scores = [
        scorer.score_tokens([(token,) for token in rng.sample(range(10**6), 2)], [5, 6]) for _ in range(3000)
    ]
    assert np.var(total_scores) == pytest.approx(2 * scorer.null_variance, rel=0.08)


@pytest.mark.parametrize(
    ("toml_text", "text", "expected_count"),
    [
        ("scheme='gumbel'\nwindow=2", "abcabcabd", 3),
        ("scheme='kgw'", "abcabcabd", 3),
        ("scheme='kgw'\nwindow=2\nhashing='sum'", "abab", 1),
        ("scheme='kgw'\nwindow=2\nhashing='last'", "abcbdb", 3),
    ],
)
def test_context_is_scored_once_across_responses(load_scorer, toml_text, text, expected_count):
    scorer = load_scorer(f"key={KEY}\n{toml_text}")
    assert [scorer.score_text(response).tokens for response in (text, text, "")] == [expected_count, 0, 0]


@pytest.mark.parametrize("scheme", ["kgw", "gumbel", "synthid"])
def test_z_score_of_each_variant_has_its_null_distribution_over_keys_on_repetitive_text(load_scorer, scheme):
    rng = random.Random(0)
    text = " ".join(rng.choices(["".join(map(chr, rng.sample(range(33, 127), 5))) for _ in range(30)], k=200))
    scores = [load_scorer(f"scheme='{scheme}'\nkey={rng.getrandbits(40)}").score_text(text) for _ in range(60)]
    for variant_scores in zip(*([score, *score.other_variants] for score in scores), strict=True):
        z_scores = list(map(compute_z_score, variant_scores))
        # The excluded layer has the highest score of the 30 layers, and its expected z is 2.04.
        expected_mean = -0.38 if variant_scores[0].variant == "transformers-synthid" else 0
        assert abs(np.mean(z_scores) - expected_mean) < 0.45
        assert 0.7 < np.std(z_scores) < 1.3


@pytest.mark.parametrize("token_count", [50, 300, 5000])
def test_p_values_are_exact_for_gumbel_and_conservative_for_green_lists(token_count):
    result = run_keyed_test(1.3 * token_count, token_count, token_count, token_count)
    assert result.pvalue == pytest.approx(stats.gamma.sf(1.3 * token_count, token_count))
    for gamma in (0.1, 0.25, 0.5):
        null_mean, null_variance = gamma * token_count, gamma * (1 - gamma) * token_count
        for test_alpha in (1e-2, 1e-4, 1e-7):
            critical_count = stats.binom.isf(test_alpha, token_count, gamma)
            result = run_keyed_test(critical_count + 1, null_mean, null_variance, token_count)
            assert result.pvalue > 0.8 * stats.binom.sf(critical_count, token_count, gamma)
            assert result.statistic == pytest.approx((critical_count + 1 - null_mean) / null_variance**0.5)


def run_keyed_plan(get_score):
    """Return the outcome and the sample count when `get_score` maps each sample number to its score."""
    scheduler = Scheduler(AuditOptions(alpha=0.001, tests=["keyed-z"]), TargetInfo(access=ACCESS_TEXT, has_key=True))
    while scheduler.current_round:
        scheduler.advance_round([Observation(keyed=get_score(sample.number)) for sample in scheduler.current_round])
    return scheduler.progress.results["keyed-z"].outcome, scheduler.sample_count


def make_score(total_score, token_count, **fields):
    return KeyedScore(total=total_score, null_mean=token_count, null_variance=token_count, tokens=token_count, **fields)


def test_plan_stops_at_a_decision_and_never_sums_scores_of_different_runs():
    assert run_keyed_plan(lambda _: make_score(300, 200)) == ("found", 2)
    assert run_keyed_plan(lambda _: make_score(200, 200)) == ("clear", 16)
    assert run_keyed_plan(lambda _: make_score(5, 5)) == run_keyed_plan(lambda _: make_score(0, 0)) == ("unsure", 64)
    assert run_keyed_plan(lambda sample_number: make_score(230, 200, tally=sample_number)) == ("unsure", 64)


def test_alpha_is_split_between_variants():
    # The unadjusted p-value is 0.0001, and the adjustment for five interim analyses yields 0.0005.
    total_score = stats.gamma.isf(1e-4, 400)
    assert evaluate_scores([make_score(total_score, 400)], 0.001).outcome == "found"
    result = evaluate_scores([make_score(total_score, 400, other_variants=[make_score(400, 400)] * 3)], 0.001)
    assert (result.outcome, result.p_value) == ("unsure", pytest.approx(0.002))


@pytest.mark.parametrize(
    ("total_score", "token_count", "expected_outcome"),
    [(3000, 3000, "clear"), (3150, 3000, "unsure"), (200, 200, "unsure"), (0, 0, "unsure"), (300, 200, "found")],
)
def test_key_is_ruled_out_only_if_every_variant_is_ruled_out(total_score, token_count, expected_outcome):
    score = make_score(3000, 3000, other_variants=[make_score(total_score, token_count)])
    assert evaluate_scores([score], 0.001).outcome == expected_outcome


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_toml_and_json_produce_the_same_score(load_scorer, encoding):
    toml_scorer = load_scorer(f'# The key\r\nscheme = "gumbel"\r\nkey = {KEY}\r\n', encoding=encoding)
    json_scorer = load_scorer(json.dumps({"scheme": "gumbel", "key": str(KEY)}), "key.txt", encoding)
    assert toml_scorer.score_text("some ordinary text").total == json_scorer.score_text("some ordinary text").total > 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("scheme='gumbel'", "has no `key`"),
        (f"{KEY}", "not valid TOML"),
        pytest.param(f"key={'[' * 5000}{KEY}{']' * 5000}", "not valid TOML", id="deeply-nested"),
        (f"key={KEY}", "neither a scheme"),
        (f'{{"key": {KEY},}}', "not valid JSON"),
        (f"scheme='fixed'\nkey={KEY}", "invalid scheme"),
        (f"scheme='gumbel'\nkey='{KEY}x'", "invalid key"),
        (f"scheme='gumbel'\nkey=1\nkey_b='{KEY}x'", "invalid key_b"),
        (f"scheme='gumbel'\nkey={KEY}\nwidth=4", "no setting 'width'"),
        (f"scheme='gumbel'\nkey={KEY}\ntokenizer='/no/such/directory'", "The tokenizer"),
        (f"scheme='synthid'\nkey={KEY}\ntable_size=1000", "power of two"),
    ],
)
def test_invalid_key_file_raises_an_error_without_the_key(load_scorer, text, message):
    with pytest.raises(MarkprobeError, match=message) as error_info:
        load_scorer(text)
    assert str(KEY) not in str(error_info.value)


@pytest.mark.skipif(torch.cuda.is_available(), reason="requires a machine without CUDA")
def test_cuda_kgw_key_is_rejected_without_cuda(build_tiny_model, tmp_path):
    (tmp_path / "key.toml").write_text(f"scheme='kgw'\nkey={KEY}\ndevice='cuda'")
    settings = TargetSettings(model=f"hf/{build_tiny_model()[0]}", key_file=tmp_path / "key.toml")
    with pytest.raises(UsageError, match="only on CUDA"):
        asyncio.run(keyed.wrap_target(asyncio.run(open_target(settings)), settings))


@pytest.mark.parametrize(
    ("watermark", "expected_outcome"), [(f"gumbel:key={KEY}", "found"), ("gumbel:key=1", "clear"), (None, "clear")]
)
def test_audit_distinguishes_keys_and_does_not_store_them(
    build_tiny_model, tmp_path, home_directory, watermark, expected_outcome
):
    (tmp_path / "key.toml").write_text(f"scheme='gumbel'\nkey={KEY}")
    ascii_only_fields = {"logit_bias": {0: -100, **dict.fromkeys(range(95, 260), -100)}}
    report = markprobe.audit(
        f"hf/{build_tiny_model()[0]}",
        watermark=watermark,
        tests=["keyed-z"],
        key_file=tmp_path / "key.toml",
        request_fields=ascii_only_fields,
        seed=1,
    )
    assert report.test("keyed-z").outcome == expected_outcome
    assert not report.verdict_sought
    stored_bytes = b"".join(path.read_bytes() for path in home_directory.rglob("*") if path.is_file())
    assert report.id.encode() in stored_bytes
    assert str(KEY).encode() not in stored_bytes + report.model_dump_json().encode()
