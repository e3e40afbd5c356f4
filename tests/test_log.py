"""What reaches standard error. Each case runs in a new process, since pytest installs log handlers."""

import os
import subprocess
import sys

PREAMBLE = """
import logging, wardround
from wardround.log import get_logger

def log_messages(*_, **__):
    get_logger("wardround.test").info("status")
    get_logger("wardround.test").warning("label %s", "\\x1b[2J")
    return {}
"""
WARNING = "label \\x1b[2J\n"


def run_script(script, **variables):
    command = [sys.executable, "-c", PREAMBLE + script]
    return subprocess.run(
        command, capture_output=True, text=True, check=True, input="y\n", env=os.environ | variables
    ).stderr


def test_library_prints_only_warnings_by_default():
    assert run_script("log_messages()") == WARNING


def test_library_uses_the_application_handlers():
    output = run_script("logging.basicConfig(level='INFO', format='app: %(message)s'); log_messages()")
    assert output == f"app: status\napp: {WARNING}"


def test_main_prints_each_record_once():
    script = "from wardround.cli import main; logging.basicConfig(); wardround.ledger = log_messages; main(['ledger'])"
    assert run_script(script) == f"status\n{WARNING}"


def test_confirm_prints_its_escaped_summary_with_logging_disabled():
    script = r"from wardround.api.prompts import confirm; logging.disable(); confirm(['label \x1b[2J'], 'Send?', False)"
    assert run_script(script) == f"{WARNING}Send? [y/N] "


def test_track_progress_erases_the_bar_before_a_warning():
    script = "from wardround.progress import track_progress\nwith track_progress('Encoding', 2): log_messages()"
    assert run_script(script, TTY_COMPATIBLE="0") == WARNING
    output = run_script(script, TTY_COMPATIBLE="1", TTY_INTERACTIVE="1", TERM="xterm")
    assert "Encoding" in output
    assert f"\x1b[2K{WARNING}" in output
