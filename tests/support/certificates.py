"""TLS certificates for loopback servers."""

import subprocess

from tests.support.stack import find_executable


def create_certificate(directory, key_algorithm):
    """Write a self-signed certificate for 127.0.0.1 to `directory`. Return the paths of the certificate and its key."""
    certificate_file, key_file = directory / "cert.pem", directory / "key.pem"
    key_options = ["-newkey", key_algorithm, "-nodes", "-keyout", key_file]
    subject_options = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = [find_executable("openssl"), "req", "-x509", *key_options, "-out", certificate_file, *subject_options]
    subprocess.run(command, check=True, capture_output=True)
    return certificate_file, key_file
