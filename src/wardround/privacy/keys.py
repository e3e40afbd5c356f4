"""A site's keys and secret randomness.

Ed25519 signs, X25519 agrees on masks, HKDF-SHA256 derives a key for each use, and ChaCha20 expands a key. The labels
passed to `derive_key` and `sign` are part of the stored format.
"""

import base64
import secrets
from dataclasses import dataclass, field

import numpy as np
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from wardround.errors import ProtocolError
from wardround.study import Enrollment, encode_canonical_json

_ZEROS = memoryview(bytes(1 << 18))  # small enough for each chunk of a stream to stay in the CPU's cache


def derive_key(secret: bytes, *context: object) -> bytes:
    """Return a 32-byte key that is independent for each JSON-serializable `context`."""
    return HKDF(SHA256(), 32, None, encode_canonical_json(["wardround", *context])).derive(secret)


def add_keystream(values: np.ndarray, key: bytes, *, subtract: bool = False) -> None:
    """Add the uniform keystream of `key` to the contiguous uint64 array `values`, in place, modulo 2^64."""
    # Each key makes one stream only, so a fixed nonce is safe.
    stream = Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor()
    flat, chunk_size = values.reshape(-1, copy=False), len(_ZEROS) // 8
    for start in range(0, flat.size, chunk_size):
        chunk = flat[start : start + chunk_size]
        (np.subtract if subtract else np.add)(chunk, np.frombuffer(stream.update(_ZEROS[: chunk.nbytes]), "<u8"), chunk)


def generate_secret() -> bytes:
    """Return 32 bytes from the operating system's generator, independent of any seed."""
    return secrets.token_bytes(32)


@dataclass(frozen=True)
class SiteKeys:
    """A site's key pairs for one study, derived from `secret`. Only the public keys are released."""

    secret: bytes = field(default_factory=generate_secret, repr=False)

    @property
    def signing_key(self) -> str:
        """The public Ed25519 key, in base64."""
        return encode_base64(self._private_signing_key.public_key().public_bytes_raw())

    @property
    def masking_key(self) -> str:
        """The public X25519 key, in base64."""
        return encode_base64(self._private_masking_key.public_key().public_bytes_raw())

    def sign(self, purpose: str, content: object) -> str:
        """Return the base64 signature of the JSON-serializable `content`, valid for `purpose` only."""
        return encode_base64(self._private_signing_key.sign(encode_canonical_json([purpose, content])))

    def derive_shared_secret(self, peer: Enrollment) -> bytes:
        """Return the Diffie-Hellman secret of this site and `peer`."""
        try:
            return self._private_masking_key.exchange(
                X25519PublicKey.from_public_bytes(decode_base64(peer.masking_key))
            )
        except ValueError:
            raise ProtocolError(f"The card of {peer.name!r} has an unusable key. Ask that site for its card.") from None

    @property
    def _private_signing_key(self) -> Ed25519PrivateKey:
        return Ed25519PrivateKey.from_private_bytes(derive_key(self.secret, "signing"))

    @property
    def _private_masking_key(self) -> X25519PrivateKey:
        return X25519PrivateKey.from_private_bytes(derive_key(self.secret, "masking"))


def is_signed_by(enrollment: Enrollment, purpose: str, content: object, signature: str) -> bool:
    """Return whether the site of `enrollment` made `signature` with `SiteKeys.sign(purpose, content)`."""
    try:
        key = Ed25519PublicKey.from_public_bytes(decode_base64(enrollment.signing_key))
        key.verify(decode_base64(signature), encode_canonical_json([purpose, content]))
    except (InvalidSignature, ValueError):
        return False
    return True


def encode_base64(raw: bytes) -> str:
    """Return `raw` as base64 text."""
    return base64.b64encode(raw).decode()


def decode_base64(text: str) -> bytes:
    """Decode `text`, raising ValueError unless it is strict base64."""
    return base64.b64decode(text, validate=True)
