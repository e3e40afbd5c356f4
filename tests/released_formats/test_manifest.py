import hashlib

from tests.released_formats.support import FIXTURE_DIRECTORY

MANIFEST_SHA256 = "afa2faaed89fb221891053b711da2e425477efab862928766358f67c51461375"


def compute_sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def test_fixtures_match_manifest():
    manifest = FIXTURE_DIRECTORY / "SHA256SUMS"
    assert compute_sha256(manifest) == MANIFEST_SHA256
    expected = {name: checksum for checksum, name in map(str.split, manifest.read_text().splitlines())}
    paths = [path for path in FIXTURE_DIRECTORY.rglob("*") if path.is_file() and path != manifest]
    assert {path.relative_to(FIXTURE_DIRECTORY).as_posix(): compute_sha256(path) for path in paths} == expected
