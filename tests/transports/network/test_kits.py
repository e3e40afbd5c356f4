import os
import shutil
import sys
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.datasets import CLINICS
from wardround import Study, WardroundError, network
from wardround.errors import ConfigurationError
from wardround.privacy.ledger import open_ledger
from wardround.transports.network import certificates
from wardround.transports.network.kits import Kit


def provision(parties, out="kits", **options):
    return network.provision(parties.study, parties.directory / out, **{"host": "localhost"} | options)


@pytest.mark.skipif(os.name != "posix", reason="file modes")
def test_provision_writes_private_kits_without_authority_or_masking_key(consortium):
    parties = consortium("private", CLINICS[:3])
    kits = provision(parties)
    assert set(kits) == {None, *CLINICS[:3]}

    keys = set()
    with open_ledger(parties.homes / "ash") as ledger:
        secret = ledger.get_or_create_secret(Study.load(parties.study).protocol_fingerprint, "ash", 0)
    for kit in kits.values():
        assert not any(path.stat().st_mode & 0o077 for path in (kit, *kit.iterdir()))
        assert [path.name for path in kit.iterdir() if b"PRIVATE KEY" in path.read_bytes()] == ["own.key"]
        assert not any(secret in path.read_bytes() for path in kit.iterdir())
        keys.add((kit / "own.key").read_bytes())
    assert len(keys) == 4

    for path in (kits["ash"], kits["ash"] / "own.key"):
        path.chmod(0o755)
    with pytest.raises(ConfigurationError, match=r"Other users .* `chmod 700`"):
        Kit.load(kits["ash"], of_site=True)


def test_provision_gives_each_site_name_its_own_directory(consortium):
    parties = consortium("open")
    names = ["../up", "Coordinator", "St. Mary's", "St Mary s", "Hôpital Nord", "server", "?"]
    kits = provision(parties, sites=names)
    assert {kit.parent for kit in kits.values()} == {parties.directory / "kits"}
    assert [Kit.load(kits[name], of_site=True).config.site for name in names] == names
    assert Kit.load(kits[None], of_site=False).config.site is None


@pytest.mark.parametrize(
    ("level", "options", "message"),
    [
        ("open", {}, "no roster. Name each of its sites with --site"),
        ("open", {"sites": ["ash", "ASH"]}, "Two sites have the same name"),
        ("open", {"sites": "ash", "host": "localhost:8443"}, "Give the port with --port"),
        ("open", {"sites": "ash", "port": 70000}, "port: Input should be less than"),
        ("open", {"sites": "ash", "days": 0}, "Correct --days"),
        ("private", {"sites": CLINICS}, "Each site runs `wardround enroll`"),
    ],
)
def test_provision_rejects_invalid_options(consortium, level, options, message):
    parties = consortium(level, enroll=False)
    with pytest.raises(WardroundError, match=message):
        provision(parties, **options)
    assert not (parties.directory / "kits").exists()


def test_provision_requires_overwrite(consortium):
    parties = consortium("open")
    provision(parties, sites="ash")
    with pytest.raises(ConfigurationError, match="pass --overwrite"):
        provision(parties, sites="ash")


def test_kit_load_rejects_wrong_directory(consortium):
    parties = consortium("open")
    kits = provision(parties, sites="ash")
    for path, of_site, message in [
        (parties.directory / "kits", True, "is not a kit"),
        (kits[None], True, "is not a site's kit"),
        (kits["ash"], False, "is the kit of the site 'ash'"),
    ]:
        with pytest.raises(ConfigurationError, match=message):
            Kit.load(path, of_site=of_site)


@pytest.mark.parametrize("files", [["own.key"], ["own.crt"], ["own.key", "own.crt"], ["authority.crt"]])
def test_kit_load_rejects_files_of_another_kit(consortium, files):
    parties = consortium("open")
    kit, other_kit = (provision(parties, out, sites="ash")["ash"] for out in ("kits", "others"))
    for name in files:
        shutil.copy(other_kit / name, kit)
    with pytest.raises(ConfigurationError, match="damaged or not this kit's"):
        Kit.load(kit, of_site=True)


def test_kit_load_warns_before_expiry_and_rejects_after(consortium, monkeypatch, capsys):
    kit = provision(consortium("open"), sites="ash", days=20)["ash"]
    Kit.load(kit, of_site=True)
    assert "expires on" in capsys.readouterr().err

    class FutureDatetime(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(UTC) + timedelta(days=21)

    monkeypatch.setattr(certificates, "datetime", FutureDatetime)
    with pytest.raises(ConfigurationError, match=r"expired on .* renews all kits"):
        Kit.load(kit, of_site=True)


def test_serve_without_extra_names_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvflare", None)
    with pytest.raises(ConfigurationError, match=r"pip install '\.\[network\]'"):
        network.serve("kit")
