import re

import pytest
import typer

from tests.manual.pages import PAGES, ROOT, read_code_blocks
from wardround.cli import COMMANDS, create_app

DOCUMENTED_COMMANDS = [
    argv[1:] for page in PAGES for block in read_code_blocks(page) for argv in block.commands if argv[0] == "wardround"
]


@pytest.mark.parametrize("argv", DOCUMENTED_COMMANDS, ids=" ".join)
def test_documented_command_parses(argv):
    command = typer.main.get_command(create_app())
    while hasattr(command, "commands"):
        command, argv = command.commands[argv[0]], argv[1:]
    assert command.make_context(command.name, argv).args == []


def test_reference_lists_every_command():
    documented_names = re.findall(r"^\| `(\w+)", (ROOT / "docs/reference.md").read_text("utf-8"), re.MULTILINE)
    assert {"network", *(name for names in COMMANDS.values() for name in names)} <= set(documented_names)


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text("utf-8")):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
