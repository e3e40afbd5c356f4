"""Kits provisioned by 0.1.0 still authenticate both ends of a connection."""

import json
from contextlib import ExitStack

import wardround
from tests.released_formats.support import assert_predictions_match, read_json
from tests.support.network import Command, find_free_port


def test_site_kit_downloads_model_from_coordinator(fixture_copy):
    kits, port = fixture_copy / "studies/network/kits", find_free_port()
    site_config = kits / "north/kit.json"
    site_config.write_text(json.dumps(read_json(site_config) | {"port": port}))
    wardround.network.run(kits / "coordinator", "coordinator-model", timeout=5, evaluate=False)
    with ExitStack() as stack:
        server = Command(fixture_copy / "serve.log", "serve", "--kit", kits / "coordinator", "--port", port)
        stack.callback(server.kill)
        arguments = ("data/north.csv", "--kit", kits / "north", "--out", "site-model", "--yes")
        site = Command(fixture_copy / "join.log", "join", *arguments)
        stack.callback(site.kill)
        site.wait_for_exit()
    assert_predictions_match("site-model", "studies/network/final-predictions.csv")
