"""`LabModel` against unmodified transformers. On the CPU, most tests also run with the GPU's engine."""

from concurrent.futures import CancelledError

import numpy as np
import pytest
import torch
import transformers

from markprobe_api.errors import TargetError, UsageError
from markprobe_probe.lab import devices, loading, watermarks
from markprobe_probe.lab.engines import packed_model, paged, prefix_sharing
from markprobe_probe.lab.engines.generic import GenericEngine
from markprobe_probe.lab.model import LabModel, get_model
from markprobe_probe.lab.requests import LogitsRequest, SamplingParams, TextRequest
from markprobe_probe.lab.tokenization import IncrementalDetokenizer, TextCodec

SMOLLM2_MODEL, GPT2_MODEL, T5_MODEL = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "google/flan-t5-small",
)


@pytest.fixture(params=["prefix_sharing", "paged"] if devices.resolve_device().type == "cpu" else ["paged"])
def engine_name(request, monkeypatch):
    """Select the engine for architectures that support packing."""
    if request.param == "paged":
        monkeypatch.setattr(loading, "PrefixSharingEngine", paged.PagedEngine)
    return request.param


@pytest.fixture
def lab_model(build_tiny_model, engine_name):
    return LabModel(build_tiny_model()[0])


def make_request(text, max_tokens=8, **options):
    return TextRequest(messages=[{"role": "user", "content": text}], max_tokens=max_tokens, **options)


def make_biased_sampling(lab_model, text, bias=30, **options):
    return SamplingParams(
        logit_bias=dict.fromkeys(lab_model.codec.encode_text(text, add_special_tokens=False), bias), **options
    )


def compute_reference_logits(model, tokens, encoder_tokens=()):
    if model.config.is_encoder_decoder:
        return model(torch.tensor([encoder_tokens]), decoder_input_ids=torch.tensor([tokens])).logits[0]
    return model(torch.tensor([tokens])).logits[0]


def assert_logits_match_reference(lab_model, reference_model, requests):
    tokens_by_request, logits_by_request = {}, [[] for _ in requests]

    def record_logits(index, sequence, row_logits):
        assert row_logits.device == lab_model.device
        tokens_by_request[index] = [*sequence.prompt, *sequence.response]
        logits_by_request[index].append(row_logits.cpu())

    results = lab_model.generate_responses(requests, logits_hook=record_logits)
    for index, (request, result) in enumerate(zip(requests, results, strict=True)):
        assert len(logits_by_request[index]) == result.output_tokens
        encoder_tokens = lab_model.codec.encode_prompt(request.messages).encoder_tokens
        expected = compute_reference_logits(reference_model, tokens_by_request[index], encoder_tokens)[
            -result.output_tokens :
        ]
        torch.testing.assert_close(torch.stack(logits_by_request[index]), expected, atol=1e-3, rtol=1e-4)


def record_pass_token_counts(lab_model, monkeypatch):
    """Return a list that receives the number of tokens, without padding, in each later forward pass."""
    pass_token_counts = []
    model = lab_model.load_weights()
    if isinstance(model.engine, paged.PagedEngine):
        run_pass = paged.KvPool.run_pass

        def run_and_record_pass(pool, segments, *arguments):
            pass_token_counts.append(sum(len(segment.tokens) for segment in segments))
            return run_pass(pool, segments, *arguments)

        monkeypatch.setattr(paged.KvPool, "run_pass", run_and_record_pass)
    else:
        model.module.get_input_embeddings().register_forward_hook(
            lambda _, inputs, __: pass_token_counts.append(inputs[0].numel())
        )
    return pass_token_counts


def test_logits_of_every_step_match_a_reference_forward_pass(build_tiny_model, architecture, engine_name):
    directory, reference_model = build_tiny_model(architecture)
    lab_model = LabModel(directory)
    # `logit_bias` selects 3 tokens, so responses share prefixes, and draft tokens are both accepted and rejected.
    texts = ["xy abcabcabc", "xy abcabcabc", "xy abcabcabc and more", "xy cabcab", "xy abcabcabd", "xy"]
    requests = [
        make_request(
            texts[seed % 6], max_tokens=1 + seed % 11, noise=seed, sampling=make_biased_sampling(lab_model, "abc")
        )
        for seed in range(24)
    ]
    assert_logits_match_reference(lab_model, reference_model, requests)
    requests = [make_request("xy abcab and then"), make_request("z"), requests[10]]
    assert_logits_match_reference(lab_model, reference_model, requests)
    assert isinstance(lab_model.load_weights().engine, GenericEngine) == (
        architecture not in packed_model.PACKABLE_MODEL_TYPES
    )

    requests = [LogitsRequest(prefix=text, ending=suffix) for text in texts for suffix in (" one", " three")]
    for request, result in zip(requests, lab_model.compute_logits(requests), strict=True):
        expected = compute_reference_logits(
            reference_model, *lab_model.codec.encode_context(request.prefix, request.ending)
        )
        np.testing.assert_allclose(result.logits, expected[-1], atol=1e-3, rtol=1e-4)


def test_long_prompts_and_responses_match_a_reference_forward_pass(build_tiny_model, lab_model, monkeypatch):
    monkeypatch.setattr(paged, "MAX_PREFILL_TOKENS", 150)
    request_lengths = [(3, 140), (120, 20), (300, 5), (300, 5), (129, 1)]
    requests = [
        make_request(
            ("abcdabce" * 40)[:length] + "?", max_tokens, noise=seed, sampling=make_biased_sampling(lab_model, "abcde")
        )
        for seed, (length, max_tokens) in enumerate(request_lengths)
    ]
    assert_logits_match_reference(lab_model, build_tiny_model()[1], requests)


@pytest.mark.pretrained
@pytest.mark.parametrize("model_name", [SMOLLM2_MODEL, GPT2_MODEL, T5_MODEL])
def test_logits_of_pretrained_models_match_a_reference_forward_pass(model_name):
    auto_class = transformers.AutoModelForSeq2SeqLM if model_name == T5_MODEL else transformers.AutoModelForCausalLM
    reference_model = auto_class.from_pretrained(model_name, dtype=torch.float32).requires_grad_(False)
    requests = [make_request("one red fish, one red fish, one", 5), make_request("one red hen sat down", 3, noise=1)]
    assert_logits_match_reference(get_model(model_name, "float32"), reference_model, requests)


def test_response_is_independent_of_batch_and_memory_limits(build_tiny_model, lab_model, engine_name, monkeypatch):
    specs = [None, *watermarks.SCHEMES]
    requests = [
        make_request(
            "abab" * (1 + seed % 3), noise=seed, watermark=specs[seed % len(specs)], sampling=SamplingParams(top_k=seed)
        )
        for seed in range(20)
    ]
    expected = lab_model.generate_responses(requests)
    assert len({result.text for result in expected}) > 15
    assert [lab_model.generate_responses([request])[0] for request in requests] == expected

    monkeypatch.setattr(prefix_sharing, "MAX_BATCH_BYTES", 30_000)
    monkeypatch.setattr(prefix_sharing, "MAX_CACHE_BYTES", 5_000)
    constrained_model = LabModel(build_tiny_model()[0])
    engine = constrained_model.load_weights().engine
    monkeypatch.setattr(devices, "get_free_memory_bytes", lambda device: 300_000)
    assert constrained_model.generate_responses(requests) == expected
    if engine_name == "paged":
        assert engine._pool.capacity < 20 * 8
    else:
        assert sum(kv_tensor.nbytes for kv_tensor in engine._prefix_cache.values()) <= 5_000


def test_each_distinct_prefix_is_evaluated_once(lab_model, monkeypatch):
    pass_token_counts = record_pass_token_counts(lab_model, monkeypatch)
    sampling = make_biased_sampling(lab_model, "ab")
    results = lab_model.generate_responses(
        [make_request("0123456789", 4, noise=seed, sampling=sampling) for seed in range(300)]
    )
    assert sum(pass_token_counts) == 10 + len({result.text[:length] for result in results for length in (1, 2, 3)})
    pass_token_counts.clear()
    lab_model.compute_logits([LogitsRequest(prefix="0123456789xyz", ending=suffix) for suffix in ("p", "qr")])
    assert pass_token_counts == [3 + 1 + 2]


def test_accepted_draft_tokens_reduce_the_forward_pass_count(lab_model, monkeypatch):
    pass_token_counts = record_pass_token_counts(lab_model, monkeypatch)
    # The prompt's last token and the first sampled token form the bigram "ba", which 8 draft tokens follow.
    request = make_request("baaaaaaaaab", 10, sampling=make_biased_sampling(lab_model, "a", 100))
    assert lab_model.generate_responses([request])[0].text == "a" * 10
    assert pass_token_counts == [11, 9]


def test_generation_stops_at_eos_max_lines_and_context_length(lab_model):
    line_sampling = make_biased_sampling(lab_model, "a \n", 900, temperature=20)
    eos_result, full_context_result, *line_results = lab_model.generate_responses(
        [
            make_request("x", sampling=SamplingParams(logit_bias={0: 100})),
            make_request("x" * 397, sampling=make_biased_sampling(lab_model, "a", 100)),
            *(make_request("x", 200, max_lines=2, noise=seed, sampling=line_sampling) for seed in range(5)),
        ]
    )
    assert (eos_result.text, eos_result.finish, eos_result.input_tokens, eos_result.output_tokens) == ("", "stop", 1, 1)
    assert (full_context_result.text, full_context_result.finish) == ("aaa", "length")
    for result in line_results:
        assert result.finish == "stop"
        assert sum("a" in line for line in result.text.split("\n")) == 2
        assert "a" in result.text.split("\n")[-2]
        assert result.text.endswith("\n")


def test_logprobs_are_computed_before_sampling_parameters_and_watermark(build_tiny_model, lab_model):
    request = make_request("hello", top_logprobs=3, watermark="kgw:delta=9", sampling=SamplingParams(temperature=0.5))
    [result] = lab_model.generate_responses([request])
    logits = compute_reference_logits(
        build_tiny_model()[1], lab_model.codec.encode_text("hello", add_special_tokens=True)
    )[-1]
    expected = logits.log_softmax(-1).topk(3).values.tolist()
    assert [logprob for _, logprob in result.tokens[0][1]] == pytest.approx(expected, abs=1e-4)
    assert "".join(text for text, _ in result.tokens) == result.text


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_logits_include_only_bias_watermarks_and_preserve_their_precision(build_tiny_model, engine_name, dtype):
    lab_model = LabModel(build_tiny_model()[0], dtype)
    specs = [None, "kgw:delta=1.7", "gumbel", "synthid", "fixed"]
    results = lab_model.compute_logits([LogitsRequest(prefix="a b", ending=" c", watermark=spec) for spec in specs])
    unbiased_logits, biased_logits, *sampling_scheme_logits = (result.logits for result in results)
    assert all(np.array_equal(unbiased_logits, logits) for logits in sampling_scheme_logits)
    assert (
        np.isclose(biased_logits - unbiased_logits, 1.7, atol=0.04).sum()
        == np.count_nonzero(biased_logits - unbiased_logits)
        == 65
    )
    assert np.array_equal(biased_logits, torch.tensor(biased_logits).to(lab_model.dtype).float())
    assert (
        lab_model.generate_responses([make_request("abab", 4, sampling=make_biased_sampling(lab_model, "ab"))] * 2)[
            0
        ].output_tokens
        == 4
    )


@pytest.mark.pretrained
@pytest.mark.parametrize("model_name", [SMOLLM2_MODEL, T5_MODEL])
def test_token_texts_preserve_spaces_and_suffix_tokens_are_independent_of_prefix(model_name):
    codec = TextCodec(model_name)
    text = " Tuesday was grey, isn't it" + (" 🦜 漢" if model_name == SMOLLM2_MODEL else "")
    detokenizer = IncrementalDetokenizer(codec)
    for token in codec.encode_text(text, add_special_tokens=False):
        detokenizer.add_token(token)
    assert detokenizer.flush_text() == text
    assert detokenizer.token_texts[0] == " Tuesday"
    suffix_tokens = codec.encode_text("ing on", add_special_tokens=False)
    assert {codec.encode_context(prefix, "ing on").tokens[-len(suffix_tokens) :] for prefix in ("go", "a ", "")} == {
        suffix_tokens
    }
    assert codec.info.chat == ("You are a helpful" in codec.info.context_text) == (model_name == SMOLLM2_MODEL)


def test_registered_processor_is_instantiated_per_response(build_tiny_model, monkeypatch):
    class CountingProcessor(transformers.LogitsProcessor):
        call_count = 0

        def __call__(self, input_ids, scores):
            assert input_ids.shape == (1, 1 + self.call_count)
            scores[0, digit_tokens[self.call_count]] += 100
            self.call_count += 1
            return scores

    lab_model = LabModel(build_tiny_model()[0])
    digit_tokens = lab_model.codec.encode_text("0123", add_special_tokens=False)
    monkeypatch.setattr(watermarks, "SCHEMES", dict(watermarks.SCHEMES))
    watermarks.register_processor("counting", CountingProcessor)
    watermarks.register_processor("failing", lambda: 1 / 0)
    assert [
        result.text for result in lab_model.generate_responses([make_request("x", 4, watermark="counting")] * 2)
    ] == ["0123"] * 2
    with pytest.raises(TargetError, match="'failing' failed: ZeroDivisionError"):
        lab_model.generate_responses([make_request("x", watermark="failing")])
    with pytest.raises(UsageError, match="built-in"):
        watermarks.register_processor("kgw", CountingProcessor)


def test_model_loads_without_kernels_from_the_hub(lab_model, monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    assert not lab_model.load_weights().module.use_kernels


def test_model_is_usable_after_cancellation_during_prefill(build_tiny_model, lab_model, monkeypatch):
    monkeypatch.setattr(paged, "MAX_PREFILL_TOKENS", 128)
    requests, cancellation_flags = [make_request("a long prompt, " * 20)], iter([False, False, True])
    with pytest.raises(CancelledError):
        lab_model.generate_responses(requests, is_cancelled=lambda: next(cancellation_flags))
    assert_logits_match_reference(lab_model, build_tiny_model()[1], requests)


@pytest.mark.parametrize("logit_value", [torch.nan, torch.inf])
def test_non_finite_logits_raise_target_error(build_tiny_model, logit_value, monkeypatch):
    monkeypatch.setattr("markprobe_probe.lab.sampler.MAX_UNPRUNED_CANDIDATE_COUNT", 0)
    lab_model = LabModel(build_tiny_model()[0])
    lab_model.load_weights().module.lm_head.register_forward_hook(lambda _, __, logits: logits.fill_(logit_value))
    with pytest.raises(TargetError, match="non-finite logits"):
        lab_model.generate_responses([make_request("x", watermark=spec) for spec in (None, *watermarks.SCHEMES)])


def test_invalid_requests_raise_one_sentence_errors(build_tiny_model, tmp_path):
    lab_model = LabModel(build_tiny_model()[0])
    with pytest.raises(TargetError, match=r"shorter than the context length of .*, 400 tokens"):
        lab_model.generate_responses([make_request("x" * 400)])
    with pytest.raises(TargetError, match="must not be empty"):
        lab_model.compute_logits([LogitsRequest(prefix="", ending="")])
    with pytest.raises(UsageError, match="logit_bias"):
        lab_model.generate_responses([make_request("x", sampling=SamplingParams(logit_bias={260: 1}))])
    for model_name in (str(tmp_path), str(tmp_path / "missing")):
        with pytest.raises(TargetError, match=r"^The model .*\.$"):
            LabModel(model_name)
