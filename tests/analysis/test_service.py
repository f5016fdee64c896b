"""The analysis service's RPCs, called directly instead of through a probe."""

import json

import numpy as np
import pytest
from google.protobuf.json_format import MessageToDict

import markprobe
from markprobe_analysis.evaluator import evaluate_evidence
from markprobe_analysis.validation import validate_observation
from markprobe_api import tensors
from markprobe_api.errors import LimitError, NotFoundError, UsageError
from markprobe_api.v1 import analysis_pb2 as pb
from markprobe_api.v1 import evidence_pb2 as evidence
from markprobe_api.v1.audit_pb2 import ACCESS_LOGITS, AuditOptions, Budget, TargetInfo, Usage
from markprobe_api.v1.evidence_pb2 import OUTCOME_OK, Observation
from tests.support import fakes
from tests.support.served import ManualEvidenceStream, run_services

TARGET = TargetInfo(name="manual", access=ACCESS_LOGITS)


@pytest.fixture
def analysis_client(embedded_client):
    return embedded_client.select_services("any/target").analysis


def create_audit(analysis_client, **options):
    options = AuditOptions(**{"tests": ["mean-adjacent"], "samples": 3, **options})
    return analysis_client.call_unary("CreateAudit", pb.CreateAuditRequest(options=options, target=TARGET)).audit.id


def create_observation(sample_number, vector=(0.0, 1.0, 3.0), **fields):
    tensor = tensors.encode_tensor(np.array(vector, np.float32))
    usage = Usage(requests=1, input_tokens=5)
    return Observation(**{"number": sample_number, "outcome": OUTCOME_OK, "logits": tensor, "usage": usage, **fields})


def submit_observations(stream, *observations):
    return stream.send_step(submit=pb.Submit(observations=observations)).progress.samples_done


def test_duplicate_observation_is_counted_once(embedded_client, analysis_client):
    audit_id = create_audit(analysis_client)
    with ManualEvidenceStream(analysis_client, audit_id) as stream:
        assert (
            submit_observations(stream, create_observation(2), create_observation(2))
            == submit_observations(stream, create_observation(2, (9, 9, 9)))
            == 1
        )
    with ManualEvidenceStream(analysis_client, audit_id) as stream:
        assert [sample.number for sample in stream.send_step(next=pb.Next()).samples] == [0, 1]
        assert submit_observations(stream, create_observation(1), create_observation(2), create_observation(0)) == 3
        assert not stream.send_step(next=pb.Next()).samples
        assert submit_observations(stream, create_observation(0)) == 3
    assert list(embedded_client.evidence(audit_id)) == [
        create_observation(0),
        create_observation(1),
        create_observation(2),
    ]
    assert (
        embedded_client.report(audit_id).usage.input_tokens
        == embedded_client.find_audit(audit_id)[1].charged.input_tokens
        == 15
    )


@pytest.mark.parametrize(
    ("invalid_observation", "message"),
    [
        (create_observation(2, (0, np.nan, 1)), "NaN"),
        (create_observation(2, (0, 1, 2, 3)), "vocabulary changed from 3 to 4"),
        (
            create_observation(2, logits=evidence.Tensor(data_type="DATA_TYPE_FLOAT32", shape=[3], data=b"short")),
            "5 bytes long",
        ),
        (create_observation(2, np.zeros(262_145)), "262,144"),
        (create_observation(3), "not in the current round"),
        (create_observation(2, logits=None), "does not match"),
        (create_observation(2, integer=4), "does not match"),
        (create_observation(2, outcome=0), "no outcome"),
        (create_observation(2, text="x" * 32_001), "32,000 characters"),
        (create_observation(2, usage=Usage(requests=1, input_tokens=2**63)), "token counts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_observation_is_rejected_without_side_effects(
    embedded_client, analysis_client, invalid_observation, message
):
    audit_id = create_audit(analysis_client)
    with ManualEvidenceStream(analysis_client, audit_id) as stream:
        submit_observations(stream, create_observation(0))
        stored_audit = embedded_client.find_audit(audit_id)[1]
        with pytest.raises(UsageError, match=message):
            submit_observations(stream, create_observation(1), invalid_observation)
    assert embedded_client.find_audit(audit_id)[1] == stored_audit
    with ManualEvidenceStream(analysis_client, audit_id) as stream:
        submit_observations(stream, create_observation(1), create_observation(2))
        stream.send_step(next=pb.Next())
    assert embedded_client.report(audit_id).finished


@pytest.mark.parametrize(
    "choices",
    [[{"line": 2}], [{"line": 1}, {"line": 1}], [{"line": 0, "candidates": [{"logprob": np.nan}]}]],
)
def test_invalid_line_index_or_logprob_is_rejected(choices):
    sample = evidence.Sample(word_choices={"lines": [{"suffix": "C"}, {"suffix": "D"}]})
    validate_observation(Observation(outcome=OUTCOME_OK, choices=[{"line": 1}]), sample, None)
    with pytest.raises(UsageError):
        validate_observation(Observation(outcome=OUTCOME_OK, choices=choices), sample, None)


def test_unknown_audit_id_or_mismatched_fingerprint_is_rejected(analysis_client):
    with pytest.raises(NotFoundError):
        ManualEvidenceStream(analysis_client, "absent")
    with ManualEvidenceStream(analysis_client, audit_id := create_audit(analysis_client)) as stream:
        with pytest.raises(UsageError, match="another target"):
            ManualEvidenceStream(analysis_client, audit_id, "another fingerprint")
        assert submit_observations(stream, create_observation(0)) == 1


def test_opening_an_audit_invalidates_older_streams_across_services(analysis_client):
    audit_id = create_audit(analysis_client, budget=Budget(max_requests=3))
    reservation = pb.Reserve(attempts=[pb.Attempt(number=0), pb.Attempt(number=1)])
    with ManualEvidenceStream(analysis_client, audit_id) as old_stream, markprobe.Client() as second_client:
        assert old_stream.send_step(reserve=reservation).granted == 2
        with ManualEvidenceStream(second_client.select_services("any/target").analysis, audit_id) as new_stream:
            with pytest.raises(markprobe.MarkprobeError, match="resumed elsewhere"):
                submit_observations(old_stream, create_observation(0))
            reserve_response = new_stream.send_step(reserve=reservation)
    assert reserve_response.granted == 1
    assert "3 requests" in reserve_response.cap


def test_update_budget_does_not_modify_audit_options(embedded_client, analysis_client):
    audit_id = create_audit(analysis_client, budget=Budget(max_requests=3, max_total_tokens=50))
    analysis_client.call_unary("UpdateBudget", pb.UpdateBudgetRequest(id=audit_id, budget=Budget(max_requests=9)))
    audit = embedded_client.find_audit(audit_id)[1].audit
    assert (audit.caps, audit.options.budget.max_requests) == (Budget(max_requests=9, max_total_tokens=50), 3)


def test_delete_aborts_a_running_audit_and_removes_its_records(embedded_client, analysis_client):
    with ManualEvidenceStream(analysis_client, audit_id := create_audit(analysis_client)) as stream:
        submit_observations(stream, create_observation(0))
        embedded_client.delete(audit_id)
        with pytest.raises(markprobe.MarkprobeError, match="deleted"):
            submit_observations(stream, create_observation(1))
    assert embedded_client.list() == []
    with pytest.raises(NotFoundError):
        embedded_client.report(audit_id)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": 100_001}, r"samples must be in \[1, 100,000\]"),
        ({"prefixes": ["a"] * 10_001}, "10,000 prefixes"),
        ({"prefixes": ["a" * 32_001]}, "32,000 characters"),
        ({"prefixes": ["a" * 30_000] * 300}, "8 MiB"),
        ({"labels": {"a": "b" * 1_001}}, "1,000 characters"),
        ({"alpha": np.nan}, "alpha must"),
        ({"min_strength": 0.5}, "needs a baseline"),
        ({"baseline": "absent"}, "no baseline 'absent'"),
        ({"budget": Budget(max_cost=1)}, "--prices"),
        ({"budget": Budget(max_requests=0)}, "above 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_out_of_range_options_are_rejected(embedded_client, analysis_client, options, message):
    with pytest.raises(UsageError, match=message):
        create_audit(analysis_client, **options)
    assert embedded_client.list() == []


def test_oversized_message_is_rejected(analysis_client):
    with pytest.raises(markprobe.ServiceError, match="larger than max"):
        create_audit(analysis_client, prefixes=["a" * 17 * 2**20])


def test_audit_above_max_audits_is_rejected_and_resumable(home_directory):
    with run_services(home_directory, max_audits=1) as client:
        analysis_client = client.select_services("bot").analysis
        with (
            ManualEvidenceStream(analysis_client, create_audit(analysis_client)),
            pytest.raises(LimitError, match="limit of 1 audits"),
        ):
            client.audit("bot", samples=2, **fakes.INTEGER_AUDIT_OPTIONS)
        assert client.audit(resume=client.list(1)[0].id).finished


def test_unfinished_audit_reports_running_averages(embedded_client, monkeypatch):
    fakes.install_target(monkeypatch, batch_size=12)
    report = embedded_client.audit("fake/model", tests="dip", max_requests=50)
    assert (report.finished, report.usage.requests, report.test("dip").details["samples"]) == (False, 50, 36)


def test_report_is_a_pure_function_of_the_evidence(embedded_client, monkeypatch):
    fakes.install_target(monkeypatch, batch_size=5, concurrency=3)
    report = embedded_client.audit("fake/model", tests="paired-dip,dip", samples=40, max_requests=30)
    for _ in range(2):
        assert (
            evaluate_evidence(embedded_client.find_audit(report.id)[1].audit, embedded_client.evidence(report.id))
            == report
        )
        report = embedded_client.audit(resume=report.id, max_requests=1000)
    assert report.usage.to_verdict.requests == report.usage.requests - 40 > 0


def test_report_struct_equals_report_json(embedded_client, analysis_client):
    report = embedded_client.audit(fakes.generate_integer, samples=5, tests="rng-divergence", alpha=1e-300, seed=2**53)
    report_struct = analysis_client.call_unary("GetAudit", pb.GetAuditRequest(id=report.id)).report
    assert MessageToDict(report_struct) == json.loads(report.model_dump_json())
    assert (
        embedded_client.audit(fakes.generate_integer, samples=5, tests="rng-divergence", seed=2**64 - 1).seed
        == 2**64 - 1
    )


def test_pagination_returns_every_audit_once(analysis_client):
    created_ids = [create_audit(analysis_client) for _ in range(6)]
    request, listed_ids = pb.ListAuditsRequest(page_size=2), []
    for _ in range(3):
        page = analysis_client.call_unary("ListAudits", request)
        listed_ids, request.page_token = listed_ids + [summary.id for summary in page.audits], page.next_page_token
    assert (listed_ids, request.page_token) == (created_ids[::-1], "")
    with pytest.raises(UsageError, match="page_token"):
        analysis_client.call_unary("ListAudits", pb.ListAuditsRequest(page_token="x"))


def test_budget_exhaustion_is_stored_with_the_audit(embedded_client, tmp_path):
    report = embedded_client.audit(fakes.generate_integer, max_requests=2, **fakes.INTEGER_AUDIT_OPTIONS)
    embedded_client.export(report.id, path := tmp_path / "audit.jsonl")
    assert embedded_client.analyze(path).reason_code == report.reason_code == "budget_exhausted"
