"""The code examples in the README and docs."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]


@dataclass(frozen=True)
class CodeBlock:
    language: str
    text: str

    @property
    def commands(self):
        """The argument list of each shell command; empty for Python."""
        lines = self.text.replace("\\\n", " ").splitlines() if self.language == "sh" else []
        return [argv for line in lines if (argv := shlex.split(line, comments=True))]


def read_code_blocks(page):
    matches = re.findall(r"^```(sh|python)\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.MULTILINE | re.DOTALL)
    return [CodeBlock(*match) for match in matches]
