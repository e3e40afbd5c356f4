"""The real hub client against a local server that speaks the hub's download protocol."""

import hashlib
import json
import shutil
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from huggingface_hub import constants

from wardround import prepare
from wardround.captioning.configuration import compute_model_digest, get_model_directory
from wardround.encoders.weights import compute_weights_digest, get_encoder_directory, pin_commit
from wardround.errors import EncoderError
from wardround.study import ImageSpec, ReportSpec, Study, compute_json_digest

FIRST_COMMIT, SECOND_COMMIT = "a" * 40, "b" * 40
ENCODER_FILE_NAMES = ("config.json", "model.safetensors", "preprocessor_config.json", "processor_config.json")
FILE_NAMES = (*ENCODER_FILE_NAMES, "chat_template.jinja")
SPEC = ImageSpec(encoder="lab/encoder", feature_version=2)

pytestmark = pytest.mark.network


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.request_count += 1
        path = self.path.partition("?")[0]
        commit = next((commit for commit in (FIRST_COMMIT, SECOND_COMMIT) if commit in path), self.server.head_commit)
        if "/resolve/" in path:
            body = f"{path} at {commit}".encode()
        elif "/tree/" in path:
            sizes = {name: len(f"/lab/encoder/resolve/{commit}/{name} at {commit}") for name in FILE_NAMES}
            tree = [{"type": "file", "path": name, "size": size, "oid": commit} for name, size in sizes.items()]
            body = json.dumps(tree).encode()
        else:
            siblings = [{"rfilename": name} for name in FILE_NAMES]
            body = json.dumps({"id": "lab/encoder", "sha": commit, "siblings": siblings}).encode()
        is_denied = self.server.is_gated and "/resolve/" in path
        self.send_response(401 if is_denied else 200)
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": str(len(body))}
        for name, value in (headers | ({"X-Error-Code": "GatedRepo"} if is_denied else {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.head_commit, server.is_gated, server.request_count = FIRST_COMMIT, False, 0
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("WARDROUND_CACHE", str(tmp_path / "cache"))
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_pin_commit_makes_another_site_download_that_commit(hub, tmp_path):
    spec = pin_commit(SPEC)
    assert spec.encoder == f"lab/encoder@{FIRST_COMMIT}"
    hub.request_count = 0
    expected = compute_weights_digest(spec)
    assert hub.request_count == 0

    hub.head_commit = SECOND_COMMIT
    for name in ("hub", "cache"):
        shutil.rmtree(tmp_path / name)
    assert compute_weights_digest(spec) == expected != compute_weights_digest(SPEC)


@pytest.mark.parametrize("file_name", ENCODER_FILE_NAMES)
@pytest.mark.parametrize("evict_blob", [False, True])
def test_get_snapshot_restores_an_evicted_file_at_the_same_commit(hub, file_name, evict_blob):
    expected = compute_weights_digest(SPEC)
    path = get_encoder_directory(SPEC) / file_name
    (path.resolve() if evict_blob else path).unlink()
    hub.head_commit = SECOND_COMMIT
    assert compute_weights_digest(SPEC) == expected


def test_get_snapshot_reuses_a_0_1_download_and_completes_it_for_a_new_study(hub, tmp_path):
    directory = get_encoder_directory(SPEC)
    (directory / "processor_config.json").unlink()
    (tmp_path / "cache/encoders" / compute_json_digest(SPEC.encoder)).write_text(str(directory))
    hub.request_count = 0
    assert get_encoder_directory(ImageSpec(encoder=SPEC.encoder)) == directory
    assert hub.request_count == 0
    assert (get_encoder_directory(SPEC) / "processor_config.json").is_file()


def test_get_snapshot_completes_a_0_1_download_that_fails_the_pinned_digest(hub, tmp_path):
    spec = ImageSpec(encoder=SPEC.encoder)
    spec = spec.model_copy(update={"weights": compute_weights_digest(spec)})
    directory = get_encoder_directory(spec)
    (directory / "preprocessor_config.json").unlink()
    (tmp_path / "cache/encoders" / compute_json_digest(spec.encoder)).write_text(str(directory))
    assert compute_weights_digest(spec) == spec.weights


def test_get_model_directory_restores_an_evicted_chat_template(hub):
    spec = ReportSpec(model=SPEC.encoder, prompt="Describe the image.")
    expected = compute_model_digest(spec)
    (get_model_directory(spec) / "chat_template.jinja").unlink()
    assert compute_model_digest(spec) == expected


@pytest.mark.parametrize("from_study", [False, True])
def test_find_bundled_encoder_matches_with_or_without_the_commit(hub, tmp_path, monkeypatch, from_study):
    spec = pin_commit(SPEC).model_copy(update={"weights": compute_weights_digest(SPEC)})
    study = Study(labels=("a", "b"), image=spec)
    monkeypatch.setattr("wardround.outputs.encoder_bundle.DEFAULT_IMAGE_ENCODER", SPEC.encoder)
    monkeypatch.setattr("wardround.outputs.encoder_bundle.DEFAULT_TEXT_ENCODER", SPEC.encoder)
    directory = prepare(tmp_path / "prepared", study if from_study else None)
    monkeypatch.setenv("WARDROUND_ENCODERS", str(directory))
    shutil.rmtree(tmp_path / "hub")
    assert compute_weights_digest(spec) == compute_weights_digest(SPEC) == spec.weights


def test_get_snapshot_names_hf_token_for_a_gated_model(hub):
    hub.is_gated = True
    with pytest.raises(EncoderError, match=r"401.*HF_TOKEN"):
        get_encoder_directory(SPEC)
