import json
import socket
import time
from email.utils import formatdate

import numpy as np
import pytest

import wardround
from tests.support.servers import build_completion, decode_request_image, describe_dominant_color, mock_server
from wardround import WardroundError
from wardround.captioning.prompts import PROMPTS
from wardround.captioning.server_config import ServerConfig
from wardround.errors import ConfigurationError, EncoderError, PrivacyError
from wardround.http_client import MAX_ATTEMPTS

EXPECTED_REPORTS = ["rose seen", "leaf seen", "sky seen"] * 3
KEY = "sk-made-up-for-this-test"

pytestmark = pytest.mark.network


def describe_images(data, server, **options):
    return wardround.describe(data, **{"model": "seer", "server": server.url, "size": 64} | options)["report"].tolist()


def test_describe_sends_one_greedy_request_per_image(archive, server):
    assert describe_images(archive, server, prompt="blood", max_tokens=7, api_key=KEY) == EXPECTED_REPORTS
    for request in server.requests:
        assert (request["path"], request["headers"]["Authorization"]) == ("/v1/chat/completions", f"Bearer {KEY}")
        assert (request["model"], request["temperature"], request["max_tokens"]) == ("seer", 0, 7)
        assert request["messages"][0]["content"][1:] == [{"type": "text", "text": PROMPTS["blood"]}]


@pytest.mark.parametrize("change", [{"model": "other"}, {"prompt": "skin"}, {"max_tokens": 9}, {"size": 96}])
def test_describe_caches_by_model_prompt_and_limits(archive, server, change):
    assert describe_images(archive, server) == describe_images(archive, server) == EXPECTED_REPORTS
    assert len(server.requests) == 9
    describe_images(archive, server, **change)
    assert len(server.requests) == 18


def test_describe_resumes_after_a_failure(archive, server, tmp_path):
    server.respond = lambda request, number: (
        describe_dominant_color(request, number) if number <= 5 else (400, "no", {})
    )
    with pytest.raises(EncoderError, match=r"HTTP 400.*The 5 reports so far are cached"):
        describe_images(archive, server, out=tmp_path / "out.csv")
    assert not (tmp_path / "out.csv").exists()
    server.respond, server.requests = describe_dominant_color, []
    assert describe_images(archive, server) == EXPECTED_REPORTS
    assert len(server.requests) == 4


def test_describe_counts_refusals_and_empty_replies(archive, server, capsys):
    replies = [
        build_completion("I’m sorry, I can’t assist with identifying the type of blood cell."),
        (200, json.dumps({"choices": [{"message": {"content": None, "refusal": "Nein."}}]}), {}),
        build_completion("The", finish_reason="content_filter"),
        build_completion(None),
        build_completion(" .\n"),
    ]
    server.respond = lambda request, _: [*replies, *[build_completion(" A cell. ")] * 4][
        decode_request_image(request).min()
    ]
    for _ in range(2):
        assert describe_images(archive, server) == [""] * 5 + ["A cell."] * 4
        assert "refused 3 and wrote nothing for 2" in capsys.readouterr().err
    assert len(server.requests) == 9


@pytest.mark.parametrize("reply", [None, "I don't see any image attached. Please upload the image."])
def test_describe_raises_and_caches_nothing_without_a_usable_reply(archive, server, reply):
    server.respond = lambda *_: build_completion(reply)
    with pytest.raises(EncoderError, match=r"for all 8 images\. Check that the model and its server take images"):
        describe_images(archive, server)
    server.respond = describe_dominant_color
    assert describe_images(archive, server) == EXPECTED_REPORTS


def test_describe_rejects_a_file_name_as_prompt(archive, server):
    with pytest.raises(ConfigurationError, match="prompt"):
        describe_images(archive, server, prompt="prompts/chest.txt")
    assert not server.requests


def test_describe_redacts_a_short_key_from_errors(archive, server):
    server.respond = lambda *_: (400, "bad Bearer sk-12", {})
    with pytest.raises(EncoderError, match=r"bad Bearer \[key\]"):
        describe_images(archive, server, api_key="sk-12")


@pytest.mark.parametrize(("status", "as_date"), [(429, False), (503, False), (503, True)])
def test_describe_honors_retry_after_as_seconds_or_date(archive, server, status, as_date):
    request_times = []

    def answer_after_delay(request, number):
        request_times.append(time.time())
        retry_after = formatdate(time.time() + 2, usegmt=True) if as_date else 1
        return (
            (status, "busy", {"Retry-After": retry_after}) if number == 1 else describe_dominant_color(request, number)
        )

    server.respond = answer_after_delay
    assert describe_images(archive, server) == EXPECTED_REPORTS
    assert request_times[1] - request_times[0] >= 1


def test_describe_cancels_pending_retries_on_failure(archive, server):
    responses = {2: (503, "busy", {"Retry-After": 60}), 3: (400, "no", {})}
    server.respond = lambda request, number: responses.get(number) or describe_dominant_color(request, number)
    start = time.monotonic()
    with pytest.raises(EncoderError, match="HTTP 400"):
        describe_images(archive, server)
    assert time.monotonic() - start < 30


def create_response(finish_reason, **message):
    return 200, json.dumps({"choices": [{"message": message, "finish_reason": finish_reason}]}), {}


@pytest.mark.parametrize(
    "message",
    [
        {"content": "<think>Is it\na rose?</think>\n\nA cell."},
        {"content": "Is it a rose?</think>A cell."},
        {"content": "[THINK]Is it a rose?[/THINK]A cell."},
        {"content": "A cell.", "reasoning_content": "Is it a rose?"},
        {"content": [{"type": "thinking", "thinking": "Is it a rose?"}, {"type": "text", "text": "A cell."}]},
    ],
)
def test_describe_strips_reasoning(archive, server, message):
    server.respond = lambda *_: create_response("stop", **message)
    assert describe_images(archive, server) == ["A cell."] * 9


@pytest.mark.parametrize(
    ("response", "expected_error"),
    [
        (create_response("length", content=""), "max_tokens = 64"),
        (create_response("length", content=None, reasoning_content="The image"), "max_tokens = 64"),
        (create_response("stop", content="", reasoning="The image"), "max_tokens = 64"),
        (create_response("length", content="<think>The image"), "max_tokens = 64"),
        (create_response("abort", content="A"), "finish_reason = 'abort'"),
    ],
)
def test_describe_fails_on_a_first_reply_without_an_answer(archive, server, response, expected_error):
    server.respond = lambda *_: response
    with pytest.raises(EncoderError, match=expected_error):
        describe_images(archive, server)
    assert len(server.requests) == 1
    server.respond = describe_dominant_color
    assert describe_images(archive, server) == EXPECTED_REPORTS


@pytest.mark.parametrize(
    ("later_response", "first_is_usable", "max_request_count"),
    [
        (build_completion(""), False, 11),
        (build_completion("Sorry."), False, 11),
        (create_response("length", content=""), True, 5),
    ],
)
def test_describe_stops_early_on_unusable_replies(tmp_path, server, later_response, first_is_usable, max_request_count):
    images = np.random.default_rng(0).integers(0, 256, (40, 8, 8, 3), np.uint8)
    np.savez(tmp_path / "noise.npz", train_images=images, train_labels=np.arange(40) % 2)
    server.respond = lambda _, number: (
        build_completion("A cell.") if number == 1 and first_is_usable else later_response
    )
    with pytest.raises(EncoderError, match="max_tokens = 64"):
        describe_images(tmp_path / "noise.npz", server)
    assert len(server.requests) <= max_request_count


def test_describe_keeps_and_counts_truncated_reports(archive, server, capsys):
    server.respond = lambda _, number: build_completion("A round", finish_reason="length" if number <= 2 else "stop")
    assert describe_images(archive, server) == ["A round"] * 9
    assert "2 of 9 reports were truncated at max_tokens = 64" in capsys.readouterr().err


def test_describe_replaces_rejected_parameters_once(archive, server, capsys):
    def answer_as_reasoning_model(request, number):
        if "max_tokens" in request:
            return 400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.", {}
        if "temperature" in request:
            return 400, "Unsupported value: 'temperature' does not support 0 with this model.", {}
        return describe_dominant_color(request, number)

    server.respond = answer_as_reasoning_model
    assert describe_images(archive, server, max_tokens=900) == EXPECTED_REPORTS
    assert [request.get("max_completion_tokens") for request in server.requests] == [None] + [900] * 10
    assert "rejects temperature = 0" in capsys.readouterr().err


@pytest.mark.parametrize("failure", [(503, "loading", {}), (408, "", {}), (200, "{", {"Content-Length": 99})])
def test_describe_retries_a_transient_failure(archive, server, failure):
    server.respond = lambda request, number: (
        failure if number in (1, 2, 6) else describe_dominant_color(request, number)
    )
    assert describe_images(archive, server) == EXPECTED_REPORTS
    assert len(server.requests) == 12


@pytest.mark.parametrize(
    ("reply", "message", "attempt_count"),
    [
        ((200, "<html>Welcome</html>", {}), "other than a chat completion", 1),
        ((200, '{"choices": []}', {}), "other than a chat completion", 1),
        (build_completion({"a": 1}), "other than a chat completion", 1),
        ((429, "quota", {"Retry-After": "soon"}), "limits the rate", MAX_ATTEMPTS),
        ((500, "crashed", {}), "HTTP 500.*crashed", MAX_ATTEMPTS),
        ((400, "image input is not supported", {}), "not supported.*takes images", 1),
        ((404, "no such model", {}), "serves 'seer'", 1),
        ((401, "who?", {}), "WARDROUND_REPORT_KEY", 1),
    ],
)
def test_describe_reports_a_permanent_failure(archive, server, reply, message, attempt_count):
    server.respond = lambda *_: reply
    with pytest.raises(EncoderError, match=message):
        describe_images(archive, server)
    assert len(server.requests) == attempt_count


def test_describe_times_out(archive, server):
    server.respond = lambda *_: time.sleep(1) or build_completion("late")
    with pytest.raises(EncoderError, match=r"did not answer in 0\.05 s"):
        describe_images(archive, server, timeout=0.05)


def test_describe_names_an_unreachable_server(archive):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))  # bound, but not listening
        url = f"http://127.0.0.1:{closed_port.getsockname()[1]}/v1"
        with pytest.raises(EncoderError, match=f"{url} cannot be reached"):
            wardround.describe(archive, model="seer", server=url)


@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_describe_does_not_follow_redirects(archive, server, status):
    with mock_server() as redirect_target:
        server.respond = lambda *_: (status, "", {"Location": f"{redirect_target.url}/chat/completions"})
        with pytest.raises(EncoderError, match="never follow a redirect"):
            describe_images(archive, server)
    assert not redirect_target.requests


def test_describe_ignores_proxy_variables(archive, server, monkeypatch):
    with mock_server() as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.setenv(name, proxy.url.removesuffix("/v1"))
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert describe_images(archive, server) == EXPECTED_REPORTS
    assert not proxy.requests


@pytest.fixture
def no_sockets(monkeypatch):
    def fail_on_socket_use(*_, **__):
        pytest.fail("the network was touched")

    for name in ("socket", "getaddrinfo", "create_connection"):
        monkeypatch.setattr(socket, name, fail_on_socket_use)


@pytest.mark.parametrize("host", ["reports.invalid", "localhost.invalid", "127.0.0.1.invalid", "192.0.2.1"])
@pytest.mark.parametrize("allowed", [None, "other.invalid", "1"])
def test_describe_rejects_a_remote_host_before_opening_a_socket(archive, no_sockets, host, allowed):
    with pytest.raises(PrivacyError, match=r"is not this machine.*Nothing was sent"):
        wardround.describe(archive, model="seer", server=f"https://{host}/v1", allow_host=allowed)


def test_resolve_requires_consent_for_the_host(no_sockets, monkeypatch):
    assert not ServerConfig.resolve("https://Reports.invalid/v1", allow_host="reports.invalid").is_loopback
    monkeypatch.setenv("WARDROUND_REPORT_ALLOW_HOST", "reports.invalid")
    assert ServerConfig.resolve("https://reports.invalid").endpoint == "https://reports.invalid/v1/chat/completions"
    assert all(ServerConfig(f"http://{host}:8000").is_loopback for host in ("localhost", "127.0.0.1", "[::1]"))


@pytest.mark.parametrize(
    "url", ["localhost:8000", "ftp://localhost", f"http://me:{KEY}@localhost", f"http://localhost/v1?key={KEY}"]
)
def test_server_config_rejects_a_malformed_url_without_quoting_it(no_sockets, url):
    with pytest.raises(ConfigurationError, match="must look like") as error:
        ServerConfig(url)
    assert KEY not in str(error.value)


@pytest.mark.parametrize("status", [200, 400, 401, 429])
def test_describe_neither_shows_nor_stores_an_echoed_key(archive, server, tmp_path, capsys, status):
    server.respond = lambda *_: build_completion(f"Key {KEY}") if status == 200 else (status, f"bad key {KEY}", {})
    try:
        output = str(describe_images(archive, server, api_key=KEY, out=tmp_path / "out.csv"))
    except WardroundError as error:
        output = str(error)
    assert KEY not in output + "".join(capsys.readouterr()) + repr(ServerConfig(server.url, KEY))
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]
