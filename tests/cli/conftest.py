import io
import sys

import pytest

from wardround.cli import main


@pytest.fixture
def run_command(capsys, tmp_path, monkeypatch, home):
    """Run a command in an empty directory, and return its exit status and output."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, arguments)))
        output, code = "".join(capsys.readouterr()), exit_info.value.code
        return (1, output + code) if isinstance(code, str) else (code, output)

    return run_command
