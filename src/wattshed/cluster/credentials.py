"""Ray's token and certificates, which every node makes for itself from the cluster's one secret.

Ray's token is a shell on every node, so these files are for their owner alone.
"""

import hmac
import os
import socket
import ssl
from contextlib import suppress
from datetime import UTC, datetime
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from wattshed.host.files import write_atomically

# Fixed, so that no cluster stops on an anniversary and no node needs another's clock.
_VALID = datetime(2020, 1, 1, tzinfo=UTC), datetime(2120, 1, 1, tzinfo=UTC)
_AUTHORITY = "wattshed cluster"
_FILES = {
    "RAY_AUTH_TOKEN_PATH": "token",
    "RAY_TLS_CA_CERT": "authority.pem",
    "RAY_TLS_SERVER_CERT": "node.pem",
    "RAY_TLS_SERVER_KEY": "node.key",
}


def credential_variables(folder: str, secret: str, address: str) -> dict[str, str]:
    """What puts Ray in token mode with mutual TLS. The files are made if they are not there."""
    paths = {name: os.path.join(folder, file) for name, file in _FILES.items()}
    if not all(map(os.path.exists, paths.values())):
        for path, content in zip(paths.values(), _contents(secret, address), strict=True):
            write_atomically(path, content)
    return paths | {"RAY_AUTH_MODE": "token", "RAY_USE_TLS": "1"}


def is_of_another_cluster(head: socket.socket, secret: str) -> bool:
    """Whether the Ray at the other end has a certificate that this secret did not make."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.set_alpn_protocols(["h2"])
    context.load_verify_locations(cadata=_authority_certificate(secret).decode())
    with suppress(OSError):  # It hangs up on us in any case, since we show no certificate.
        try:
            context.wrap_socket(head).close()
        except ssl.SSLCertVerificationError:
            return True
    return False


def _authority_certificate(secret: str) -> bytes:
    key = _key(secret, "authority")
    return _certificate(key, key, _AUTHORITY, x509.BasicConstraints(True, 0))


def _contents(secret: str, address: str) -> tuple[bytes, bytes, bytes, bytes]:
    authority, key = _key(secret, "authority"), _key(secret, f"node {address}")
    addresses = map(ip_address, dict.fromkeys((address, "127.0.0.1")))
    names = [x509.DNSName("localhost"), *map(x509.IPAddress, addresses)]
    return (
        _derive(secret, "token").hex().encode(),
        _authority_certificate(secret),
        _certificate(authority, key, address, x509.SubjectAlternativeName(names)),
        key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        ),
    )


def _derive(secret: str, purpose: str) -> bytes:
    return hmac.digest(bytes.fromhex(secret), purpose.encode(), "sha256")


def _key(secret: str, purpose: str) -> ec.EllipticCurvePrivateKey:
    # 255 bits are always below the curve's order.
    return ec.derive_private_key(int.from_bytes(_derive(secret, purpose)) >> 1, ec.SECP256R1())


def _certificate(
    authority: ec.EllipticCurvePrivateKey,
    key: ec.EllipticCurvePrivateKey,
    subject: str,
    extension: x509.ExtensionType,
) -> bytes:
    issuer, holder = (x509.Name.from_rfc4514_string(f"CN={n}") for n in (_AUTHORITY, subject))
    builder = (
        x509.CertificateBuilder(issuer, holder, key.public_key(), x509.random_serial_number())
        .not_valid_before(_VALID[0])
        .not_valid_after(_VALID[1])
    )
    certificate = builder.add_extension(extension, critical=False).sign(authority, hashes.SHA256())
    return certificate.public_bytes(serialization.Encoding.PEM)
