"""Authentication, TLS, health checks and reflection, which both services share."""

import datetime

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import markprobe
from markprobe_analysis.service import AnalysisServer
from markprobe_api.settings import Settings
from markprobe_api.v1 import analysis_pb2, probe_pb2
from tests.support.fakes import INTEGER_AUDIT_OPTIONS
from tests.support.served import TOKEN, run_services

SERVICE_DESCRIPTORS = {
    "analysis": analysis_pb2.DESCRIPTOR.services_by_name["AnalysisService"],
    "probe": probe_pb2.DESCRIPTOR.services_by_name["ProbeService"],
}
AUTHENTICATED_STANDARD_METHODS = [
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
    "/grpc.health.v1.Health/Watch",
]


@pytest.fixture(scope="module")
def remote_client(tmp_path_factory):
    with run_services(tmp_path_factory.mktemp("served")) as client:
        yield client


def get_connection(client, service_kind):
    return getattr(client.select_services("bot"), service_kind)


@pytest.mark.parametrize("service_kind", SERVICE_DESCRIPTORS)
@pytest.mark.parametrize(
    "authorization", [None, "", "Bearer ", "Bearer wrong", f"Bearer {TOKEN}x", f"Bearer {TOKEN[:-1]}", TOKEN]
)
def test_every_rpc_rejects_a_missing_or_invalid_token(remote_client, service_kind, authorization):
    metadata = () if authorization is None else (("authorization", authorization),)
    methods = [
        f"/{SERVICE_DESCRIPTORS[service_kind].full_name}/{method.name}"
        for method in SERVICE_DESCRIPTORS[service_kind].methods
    ]
    for method in methods + AUTHENTICATED_STANDARD_METHODS:
        call = get_connection(remote_client, service_kind).channel.stream_stream(method)(iter([b""]), 10, metadata)
        with pytest.raises(grpc.RpcError):
            next(call)
        assert call.code() == grpc.StatusCode.UNAUTHENTICATED, method


@pytest.mark.parametrize("service_kind", SERVICE_DESCRIPTORS)
def test_health_check_requires_no_token_and_reflection_accepts_the_token(remote_client, service_kind):
    connection, full_service_name = (
        get_connection(remote_client, service_kind),
        SERVICE_DESCRIPTORS[service_kind].full_name,
    )
    for service_name in ("", full_service_name):
        response = health_pb2_grpc.HealthStub(connection.channel).Check(
            health_pb2.HealthCheckRequest(service=service_name)
        )
        assert response.status == response.SERVING
    request = reflection_pb2.ServerReflectionRequest(list_services="")
    stub = reflection_pb2_grpc.ServerReflectionStub(connection.channel)
    [response] = stub.ServerReflectionInfo(iter([request]), metadata=connection.metadata)
    assert full_service_name in [entry.name for entry in response.list_services_response.service]


def test_invalid_token_or_swapped_addresses_raise_service_error(remote_client):
    probe_address, analysis_address = remote_client.settings.probe, remote_client.settings.analysis
    with (
        markprobe.Client(probe_address, analysis_address, token="wrong") as client,
        pytest.raises(markprobe.ServiceError, match="token"),
    ):
        client.list()
    with (
        markprobe.Client(analysis_address, probe_address, token=TOKEN) as client,
        pytest.raises(markprobe.ServiceError, match="another"),
    ):
        client.list()
    with markprobe.Client(probe_address, analysis_address, token=TOKEN + "\n") as client:
        assert client.list() == []


def test_server_requires_a_token_and_an_unused_port(remote_client):
    with pytest.raises(markprobe.UsageError, match="MARKPROBE_TOKEN"):
        AnalysisServer("127.0.0.1:0", Settings())
    server = AnalysisServer("127.0.0.1:0", Settings(token=TOKEN))
    with pytest.raises(markprobe.ServiceError, match="Cannot listen"):
        AnalysisServer(server.address, Settings(token=TOKEN))
    server.stop_serving()


def write_certificate(directory, name):
    private_key, subject = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=localhost")
    current_time, validity_margin = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    builder = x509.CertificateBuilder(
        subject, subject, private_key.public_key(), 1, current_time - validity_margin, current_time + validity_margin
    )
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), False)
    pem_encoding, paths = serialization.Encoding.PEM, (directory / f"{name}.crt", directory / f"{name}.key")
    paths[0].write_bytes(builder.sign(private_key, hashes.SHA256()).public_bytes(pem_encoding))
    paths[1].write_bytes(
        private_key.private_bytes(pem_encoding, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return paths


def test_tls_applies_to_both_connections_and_verifies_the_certificate(home_directory):
    certificate_path, key_path = write_certificate(home_directory, "trusted")
    with run_services(home_directory, tls_cert=certificate_path, tls_key=key_path, tls_ca=certificate_path) as client:
        assert client.audit("bot", samples=3, **INTEGER_AUDIT_OPTIONS).finished
        address = client.settings.analysis
        for analysis_address, ca_path in [
            (address, None),
            (f"grpcs://{address}", None),
            (address, write_certificate(home_directory, "other")[0]),
        ]:
            with (
                markprobe.Client(analysis=analysis_address, token=TOKEN, tls_ca=ca_path) as misconfigured_client,
                pytest.raises(markprobe.ServiceError, match="TLS"),
            ):
                misconfigured_client.list()


def test_incomplete_tls_settings_never_fall_back_to_plaintext(home_directory):
    certificate_path, key_path = write_certificate(home_directory, "trusted")
    with pytest.raises(markprobe.UsageError, match="both"):
        AnalysisServer("127.0.0.1:0", Settings(token=TOKEN, tls_cert=certificate_path))
    with pytest.raises(markprobe.ServiceError, match="certificate and key match"):
        AnalysisServer(
            "127.0.0.1:0",
            Settings(token=TOKEN, tls_cert=write_certificate(home_directory, "other")[0], tls_key=key_path),
        )
