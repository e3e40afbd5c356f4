import os
import subprocess
import sys

import psutil
import pytest

from wardround import WardroundError
from wardround.subprocesses import SubprocessExecutor


def test_shutdown_terminates_the_worker_process():
    with SubprocessExecutor(1) as executor:
        worker_pid = executor.submit(os.getpid).result()
        executor.submit(os.write, 1, b"output of a decoder").result()
        assert list(executor.map(bytes, [3, 5_000_000])) == [bytes(3), bytes(5_000_000)]
    assert not psutil.pid_exists(worker_pid)


def test_submit_propagates_an_exception_and_keeps_the_worker():
    with SubprocessExecutor(1) as executor:
        with pytest.raises(ZeroDivisionError):
            executor.submit(divmod, 1, 0).result()
        assert executor.submit(divmod, 7, 2).result() == (3, 1)


def test_submit_reports_the_status_of_an_exited_worker():
    with SubprocessExecutor(1) as executor, pytest.raises(WardroundError, match="unexpectedly with status 3"):
        executor.submit(os._exit, 3).result()


def test_submit_does_not_rerun_a_script_without_a_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(
        "from wardround.subprocesses import SubprocessExecutor\n"
        "print('started')\n"
        "print(SubprocessExecutor(1).submit(abs, -2).result())\n"
    )
    output = subprocess.check_output([sys.executable, tmp_path / "script.py"], stderr=subprocess.STDOUT, text=True)
    assert output.split() == ["started", "2"]
