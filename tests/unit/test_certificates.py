"""Members' certificates suit browsers, and work together with those that earlier releases made."""

import contextlib
import datetime
from unittest import mock

import pytest
from cryptography import x509
from support.cluster import enrol, mesh_of

from mpc_service.contract.members.identity import Identity
from mpc_service.contract.wire import channels
from mpc_service.contract.wire.stubs.peer_pb2 import Frame, PullRequest
from parties.transport.mesh import pull
from parties.transport.streams import unpack


def test_the_front_ends_certificate_meets_apples_requirements():
    """They are listed at https://support.apple.com/103769."""
    certificate = Identity.create("frontend", "frontend", "mpc.example.org:7000").member.parsed
    extension = certificate.extensions.get_extension_for_class
    assert certificate.not_valid_after_utc - certificate.not_valid_before_utc < datetime.timedelta(days=825)
    assert x509.ExtendedKeyUsageOID.SERVER_AUTH in extension(x509.ExtendedKeyUsage).value
    assert "mpc.example.org" in extension(x509.SubjectAlternativeName).value.get_values_for_type(x509.DNSName)
    assert certificate.signature_hash_algorithm.name == "sha256"


def without_purposes_for(name):
    """Within this, that member's certificate is made as by earlier releases, which gave it no extended key usage."""
    add_extension = x509.CertificateBuilder.add_extension

    def add_unless_purposes(builder, extension, critical):
        if isinstance(extension, x509.ExtendedKeyUsage) and builder._subject_name.rfc4514_string() == f"CN={name}":
            return builder
        return add_extension(builder, extension, critical)

    return mock.patch.object(x509.CertificateBuilder, "add_extension", add_unless_purposes)


@pytest.mark.parametrize("earlier", ["north", "dealer"])
def test_mutual_tls_works_between_an_earlier_certificate_and_a_new_one(tmp_path, earlier):
    with contextlib.ExitStack() as stack:
        with without_purposes_for(earlier):
            north, _, dealer = enrol(tmp_path, stack, {"north": "party", "south": "party", "dealer": "dealer"})
        assert sorted(len(home.card().parsed.extensions) for home in (north, dealer)) == [2, 3]
        mesh = mesh_of(dealer, digest=b"job")
        mesh._server.start()
        stack.callback(mesh._close, patiently=False)
        channel = stack.enter_context(channels.dial(north.identity(), dealer.card()))
        assert unpack(next(pull(channel, PullRequest(attempt="1", digest=b"job"))))[0] == Frame(sequence=0)
