"""The four network commands end to end: an NVFLARE server, three sites and the run, each in a subprocess."""

import io
import json
import shutil
import signal
import zipfile
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from nvflare.fuel.f3.cellnet.defs import CellChannel, MessageHeaderKey
from nvflare.fuel.f3.message import Message
from nvflare.private import admin_defs
from nvflare.private.defs import RequestHeader, SysCommandTopic, TrainingTopic
from nvflare.private.fed.utils.fed_utils import nvflare_fobs_initialize

import wardround
from tests.support.datasets import CLINICS
from tests.support.network import ProcessFederation, start_stock_cell, wait_until
from wardround import Model, network
from wardround.cli import main
from wardround.transports.network import cells
from wardround.transports.network.messages import Response

pytestmark = [pytest.mark.network, pytest.mark.slow]

THREE_SITES = CLINICS[:3]
SOURCES = ("rosendahl", "vidir_modern", "vidir_molemax")
LESION_COUNT = 40  # of each source


@pytest.fixture(scope="module")
def skin_data(shared_data, tmp_path_factory):
    """Some lesions from three of skin4's real sources."""
    directory, table = tmp_path_factory.mktemp("skin"), pd.read_csv(shared_data / "skin4/metadata.csv", dtype=str)
    lesions = table[table["dataset"].isin(SOURCES)].drop_duplicates("lesion_id").groupby("dataset")
    table = table[table["lesion_id"].isin(lesions.sample(LESION_COUNT, random_state=0)["lesion_id"])]
    table = table[["image_id", "dx", "lesion_id", "dataset", "split"]]
    table.to_csv(directory / "all.csv", index=False)
    return SimpleNamespace(directory=directory, table=table, root=shared_data / "skin4")


def create_skin_study(skin_data, directory, method):
    """Create a masked study with the default encoder, whose sites have enrolled."""
    parties = SimpleNamespace(
        directory=directory, study=directory / "study.toml", homes=directory / "homes", names=SOURCES
    )
    parties.tables = {name: skin_data.table[skin_data.table["dataset"] == name] for name in SOURCES}
    shared_options = {"image_root": skin_data.root, "yes": True}
    wardround.init(skin_data.directory / "all.csv", parties.study, privacy="masked", method=method, **shared_options)
    for name, table in parties.tables.items():
        wardround.enroll(
            table, parties.study, name, directory / f"{name}.card", home=parties.homes / name, **shared_options
        )
    wardround.roster(directory.glob("*.card"), parties.study)
    return parties


def predict_skin(skin_data, model):
    return Model.load(model).predict_proba(skin_data.table, image_root=skin_data.root)


@pytest.fixture(scope="module", params=["closed-form", "refine"])
def completed_study(request, skin_data, tmp_path_factory):
    """An uninterrupted study. The sites start first, and wait for the server."""
    parties = create_skin_study(skin_data, tmp_path_factory.mktemp("network"), request.param)
    simulated = parties.directory / "simulated"
    wardround.simulate(
        skin_data.directory / "all.csv", simulated, study=parties.study, site="dataset", image_root=skin_data.root
    )
    with ProcessFederation(parties) as federation:
        sites = [
            federation.join(name, "--image-root", skin_data.root, "--out", parties.directory / name) for name in SOURCES
        ]
        for site in sites:
            site.wait_for_output("Waiting for the coordinator")
        server = federation.serve()
        for site in sites:
            site.wait_for_output("Connected to the coordinator")
        ports = [command.list_listening_addresses() for command in (server, *sites)]
        children = [command.process.children() for command in (server, *sites)]
        run = federation.run()
        for command in (run, *sites):
            command.wait_for_exit()
        server.process.terminate()
        server.wait_for_exit()
    return SimpleNamespace(**locals(), method=request.param)


def test_network_commands_match_simulation_on_skin4(skin_data, completed_study):
    expected = predict_skin(skin_data, completed_study.simulated / "calibrated-model")
    assert len(np.unique(expected.argmax(axis=1))) > 2
    for model in (completed_study.federation.out, *(completed_study.parties.directory / name for name in SOURCES)):
        # The coordinator's process has one thread, and the fit's rounding depends on the thread count.
        np.testing.assert_allclose(predict_skin(skin_data, model), expected, rtol=0, atol=1e-9)


def test_run_logs_progress_and_reports_reproducible_scores(skin_data, completed_study):
    output_directory, is_test = completed_study.federation.out, (skin_data.table["split"] == "test").to_numpy()
    (run,) = json.loads((output_directory / "results.json").read_text())["runs"]
    is_correct = (
        Model.load(output_directory).predict(skin_data.table[is_test], image_root=skin_data.root)
        == skin_data.table["dx"][is_test]
    )

    assert run["accuracy"] == pytest.approx(is_correct.mean())
    assert (run["method"], run["sites"], run["privacy"]) == (completed_study.method, 3, "masked")
    assert run["bytes_up"] > 3 * 30e6
    assert all(name in (output_directory / "report.html").read_text(encoding="utf-8") for name in SOURCES)
    assert f"Round {len(run['rounds'])} of {len(run['rounds'])}: 3 sites" in completed_study.run.output


def test_only_server_listens_and_no_command_forks(completed_study):
    assert completed_study.ports == [[("127.0.0.1", completed_study.federation.port)], [], [], []]
    assert completed_study.children == [[]] * 4


def kill_and_resume(federation, *options):
    """Kill all processes except one site during a partly delivered round, delete an update, and restart them."""
    first_name, _, last_name = names = federation.parties.names
    server, sites, run = (
        federation.serve(),
        [federation.join(name, *options) for name in names],
        federation.run(),
    )
    wait_until(lambda: federation.call.round > 1 or run.process.poll() is not None)
    sites[-1].process.suspend()

    def get_half_delivered_task():
        task = federation.call
        is_delivered = [federation.job_store.get_update_path(name, task).exists() for name in names]
        return task if is_delivered == [True, True, False] and task == federation.call else None

    task = wait_until(get_half_delivered_task)
    for command in (run, server, sites[0], sites[-1]):
        command.kill()
    deleted_update = federation.job_store.get_update_path(first_name, task)
    original_bytes = deleted_update.read_bytes()
    deleted_update.unlink()

    federation.serve()
    sites[0] = federation.join(first_name, *options)
    wait_until(deleted_update.exists)
    assert deleted_update.read_bytes() == original_bytes
    sites[-1], run = federation.join(last_name, *options), federation.run()
    for command in (run, *sites):
        command.wait_for_exit()
    assert f"Resuming {task}" in run.output


@pytest.mark.parametrize("completed_study", ["refine"], indirect=True)
def test_killed_processes_resume_to_same_model(skin_data, completed_study, tmp_path):
    with ProcessFederation(create_skin_study(skin_data, tmp_path, "refine")) as federation:
        kill_and_resume(federation, "--image-root", skin_data.root)
    np.testing.assert_array_equal(
        predict_skin(skin_data, federation.out), predict_skin(skin_data, completed_study.federation.out)
    )


def fill_feature_cache(parties):
    """Fill the feature cache once, so that no site's process has to load the encoders."""
    wardround.simulate(parties.table, parties.directory / "simulated", study=parties.study, site="clinic")
    return parties


def test_killed_processes_spend_budget_once(consortium):
    parties = fill_feature_cache(consortium("private", THREE_SITES, method="refine", settings={"rounds": 12}))
    with ProcessFederation(parties) as federation:
        kill_and_resume(federation)
    assert [parties.get_epsilon_spent(name) for name in THREE_SITES] == pytest.approx([4] * 3, abs=1e-4)


@pytest.fixture
def idle_federation(consortium):
    """Three sites that have approved a study, and no server yet."""
    with ProcessFederation(fill_feature_cache(consortium("masked", THREE_SITES))) as federation:
        federation.sites = [federation.join(name) for name in THREE_SITES]
        yield federation


def build_deploy_message(marker):
    """Build an NVFLARE job deployment message whose code creates the file `marker` if executed."""
    app = io.BytesIO()
    with zipfile.ZipFile(app, "w") as files:
        files.writestr("custom/own.py", f"open({str(marker)!r}, 'w')\nclass Own: ...")
        executors = [{"tasks": ["*"], "executor": {"path": "own.Own"}}]
        files.writestr("config/config_fed_client.json", json.dumps({"format_version": 2, "executors": executors}))
    job = admin_defs.Message(TrainingTopic.DEPLOY, app.getvalue())
    job.set_headers(
        {RequestHeader.JOB_ID: "job", RequestHeader.APP_NAME: "app", RequestHeader.JOB_META: {"byoc": True}}
    )
    return job


def test_join_rejects_jobs_and_admin_commands(idle_federation, tmp_path):
    nvflare_fobs_initialize()
    idle_response, marker = Response(study=idle_federation.kit.config.study).model_dump_json(), tmp_path / "ran"
    commands = [build_deploy_message(marker), admin_defs.Message(TrainingTopic.START_JOB, "")]
    commands += [admin_defs.Message(SysCommandTopic.SHELL, "pwd"), admin_defs.Message(SysCommandTopic.REPORT_ENV, "")]
    with start_stock_cell(idle_federation.kit.directory) as coordinator:
        coordinator.register_request_cb(
            cells.CHANNEL, cells.CHANNEL, lambda _: Message({cells.MESSAGE_HEADER: idle_response})
        )
        for site in idle_federation.sites:
            site.wait_for_output("Connected to the coordinator")
        for command in commands:
            replies = coordinator.broadcast_request(
                CellChannel.CLIENT_MAIN, "admin", list(coordinator.agents), Message({}, command), timeout=1
            )
            # Each request was sent and timed out without a reply.
            assert [reply.get_header(MessageHeaderKey.RETURN_CODE) for reply in replies.values()] == ["timeout"] * 3

    for site in idle_federation.sites:
        site.wait_for_output("Refused a job or command")
    idle_federation.serve()
    for command in (idle_federation.run(), *idle_federation.sites):
        command.wait_for_exit()
    assert not marker.exists()
    assert not list(tmp_path.rglob("own.py"))


def test_join_rejects_foreign_kit_and_changed_study(idle_federation):
    parties, server = idle_federation.parties, idle_federation.serve()
    for site in idle_federation.sites:
        site.wait_for_output("Connected to the coordinator")
    arguments = [
        "--study",
        parties.study,
        "--host",
        "localhost",
        "--port",
        idle_federation.port,
        "--out",
        parties.directory / "other",
    ]
    with pytest.raises(SystemExit, match="0"):
        main(["network", "provision", *map(str, arguments)])
    shutil.copytree(parties.homes / "ash", parties.directory / "copy", ignore=shutil.ignore_patterns("studies"))
    foreign_site = idle_federation.join("ash", kit=parties.directory / "other" / "ash", home=parties.directory / "copy")
    foreign_site.wait_for_exit(1)
    assert "were not provisioned together" in foreign_site.output

    # The coordinator edits the study, then the fingerprint in its kit, without the sites' approval.
    study, config = idle_federation.kit.directory / "study.toml", idle_federation.kit.directory / "kit.json"
    study.write_text(study.read_text().replace('level = "masked"', 'level = "open"'))
    with pytest.raises(wardround.WardroundError, match="The study or its roster has changed"):
        network.run(idle_federation.kit.directory, idle_federation.out)
    server.kill()
    config.write_text(
        config.read_text().replace(idle_federation.kit.config.study, wardround.Study.load(study).fingerprint)
    )
    idle_federation.serve()
    for site in idle_federation.sites:
        site.wait_for_exit(1)
        assert "and this site approved" in site.output
    assert not list(idle_federation.kit.directory.glob("rounds/*/in/*/*"))


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_commands_stop_on_signal_and_ignore_comm_config(consortium, signal_number, tmp_path, monkeypatch):
    (tmp_path / "comm_config.json").write_text('{"max_message_size": 10}')
    monkeypatch.chdir(tmp_path)
    with ProcessFederation(fill_feature_cache(consortium("open", THREE_SITES))) as federation:
        server, site, run = federation.serve(), federation.join("ash"), federation.run()
        site.wait_for_output("Answered round 1")
        for command, status in ((run, 128 + signal_number), (site, 128 + signal_number), (server, 0)):
            command.process.send_signal(signal_number)
            command.wait_for_exit(status)
            assert "Stopped." in command.output

        timed_out_run = federation.run("--timeout", 0.1)
        timed_out_run.wait_for_exit(1)
        assert "still lacks 'birch', 'cedar'" in timed_out_run.output
