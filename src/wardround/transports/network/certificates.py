"""A study's certificate authority, and validation of the certificates that it issued."""

import secrets
import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.x509.oid import ExtendedKeyUsageOID
from nvflare.lighter.utils import Identity, generate_cert, generate_keys, serialize_cert, serialize_pri_key

from wardround.errors import ConfigurationError
from wardround.log import get_logger
from wardround.storage import create_private_file, read_bytes

logger = get_logger(__name__)

CA_FILE, CERTIFICATE_FILE, KEY_FILE = "authority.crt", "own.crt", "own.key"
SERVER_IDENTITY = "server"  # NVFLARE's name for the party that listens
MAX_CLOCK_SKEW = timedelta(days=1)
EXPIRY_WARNING_PERIOD = timedelta(days=30)


class CertificateAuthority:
    """Issues certificates valid for `days`. Its key is never stored, so no party can be added later."""

    def __init__(self, days: int) -> None:
        now = datetime.now(UTC)
        self._validity = {"not_valid_before": now - MAX_CLOCK_SKEW, "not_valid_after": now + timedelta(days=days)}
        self._name = Identity(f"wardround-{secrets.token_hex(8)}")
        self._key, public_key = generate_keys()
        self._certificate = generate_cert(self._name, self._name, self._key, public_key, ca=True, **self._validity)

    def issue_certificate(self, identity: str, directory: Path) -> None:
        """Write a party's key and certificate. Its extended key usage is either client or server authentication."""
        key, public_key = generate_keys()
        usage = ExtendedKeyUsageOID.SERVER_AUTH if identity == SERVER_IDENTITY else ExtendedKeyUsageOID.CLIENT_AUTH
        extensions = [(x509.ExtendedKeyUsage([usage]), True)]
        certificate = generate_cert(
            Identity(identity), self._name, self._key, public_key, extra_extensions=extensions, **self._validity
        )
        create_private_file(directory / CA_FILE).write_bytes(serialize_cert(self._certificate))
        create_private_file(directory / CERTIFICATE_FILE).write_bytes(serialize_cert(certificate))
        create_private_file(directory / KEY_FILE).write_bytes(serialize_pri_key(key))


def check_credentials(directory: Path, identity: str) -> None:
    """Reject, with the reason, credentials for which the TLS handshake would fail. Warn if they expire soon."""
    try:
        create_client_context(directory)
        certificate = _read_certificate(directory / CERTIFICATE_FILE)
        is_valid = is_issued_for(certificate, identity, directory)
    except (OSError, ValueError):
        is_valid = False
    if not is_valid:
        raise ConfigurationError(
            f"The key and certificates in {directory} are missing, damaged or not this kit's. Copy the whole kit again."
        )
    now, expiry = datetime.now(UTC), certificate.not_valid_after_utc
    renewal = "The coordinator renews all kits with `wardround network provision --overwrite`; no round is lost."
    if now < certificate.not_valid_before_utc:
        raise ConfigurationError(f"The kit {directory} was made later than {now:%Y-%m-%d}. Set this machine's clock.")
    if now > expiry:
        raise ConfigurationError(f"The kit {directory} expired on {expiry:%Y-%m-%d}. {renewal}")
    if now > expiry - EXPIRY_WARNING_PERIOD:
        logger.warning(f"The kit {directory} expires on {expiry:%Y-%m-%d}. {renewal}")


def is_issued_for(certificate: x509.Certificate, identity: str, directory: Path) -> bool:
    """Return whether the authority of the kit in `directory` issued `certificate` to `identity`."""
    try:
        certificate.verify_directly_issued_by(_read_certificate(directory / CA_FILE))
    except (InvalidSignature, TypeError, ValueError):
        return False
    return certificate.subject.rfc4514_string() == f"CN={identity}"


def create_client_context(directory: Path) -> ssl.SSLContext:
    """Return a context that trusts only the study's authority. It certified one server, so host names are ignored."""
    context = ssl.create_default_context(cafile=directory / CA_FILE)
    context.check_hostname = False
    context.load_cert_chain(directory / CERTIFICATE_FILE, directory / KEY_FILE)
    return context


def _read_certificate(path: Path) -> x509.Certificate:
    return x509.load_pem_x509_certificate(read_bytes(path, "certificate"))
