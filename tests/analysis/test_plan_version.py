"""Stored evidence is keyed only by sample number, so a change of samples or prompts requires a new plan version."""

import hashlib

from markprobe_analysis import plan
from markprobe_probe import experiments
from tests.support import low_rank
from tests.support.audit import run_audit
from tests.support.simulation import SimulatedModel, build_synthetic_recording

DIGESTS = {3: "8d3db18424980a1288a546792f61362f193cdebf3ff3b63cb4e08d65f15e80da"}
"""Increment `plan.VERSION` to change the digest, unless that version is unreleased."""


def run_reference_audits():
    for watermark, access in [(None, "logprobs"), ("gumbel:key=1", "text"), ("kgw:delta=5,key=1", "text")]:
        run_audit(
            SimulatedModel(build_synthetic_recording(), watermark).generate_responses,
            access,
            seed=1,
            save_baseline="reference",
        )
    run_audit(
        SimulatedModel(build_synthetic_recording(), "fixed:length=64").generate_responses, seed=1, tests=["diversity"]
    )
    run_audit(SimulatedModel(build_synthetic_recording(), temperature=0).generate_responses, seed=1)
    run_audit(
        SimulatedModel(build_synthetic_recording()).generate_responses, seed=1, tests=["rng-divergence"], samples=8
    )
    low_rank.audit_logits(low_rank.LowRankModel(), "paired-dip,unigram,mean-adjacent,dip", samples=8)
    low_rank.audit_logits(low_rank.LowRankModel(2, context_width=2), save_baseline="reference")


def test_samples_and_prompts_match_the_digest_of_the_plan_version(monkeypatch):
    digest, build_probe_request = hashlib.sha256(), experiments.build_probe_request

    def build_and_hash_request(sample, context):
        probe_request = build_probe_request(sample, context)
        request = probe_request.request
        prompt = (request.prefix, request.suffix) if sample.HasField("logits") else list(request.messages)
        digest.update(sample.SerializeToString(deterministic=True) + repr(prompt).encode())
        return probe_request

    monkeypatch.setattr(experiments, "build_probe_request", build_and_hash_request)
    run_reference_audits()
    assert digest.hexdigest() == DIGESTS.get(plan.VERSION), "Samples or prompts changed: increment plan.VERSION."
