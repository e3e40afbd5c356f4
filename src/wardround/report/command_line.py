"""Format the command line that repeats a run, with placeholders for local paths."""

import json
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

RENAMED_FLAGS = {"methods": "method", "settings": "set", "synonyms": "synonym"}
NEGATED_FLAGS = {"multi_label": "one-label"}
PLACEHOLDERS = {"out": "DIR", "study": "STUDY", "image_root": "FOLDER", "public_data": "PUBLIC_DATA"}
MODEL_OPTIONS = ("image_encoder", "text_encoder", "reports")


def format_command_line(command: str, options: Mapping[str, Any]) -> str:
    """Return the shell command for `command` with the keyword arguments `options`, omitting those that are None."""
    arguments = ["wardround", *command.split()]
    for name, value in options.items():
        flag = RENAMED_FLAGS.get(name, name.replace("_", "-"))
        if isinstance(value, bool):
            arguments.append(f"--{flag if value else NEGATED_FLAGS.get(name, f'no-{flag}')}")
        elif value is not None:
            arguments += [argument for text in _format_values(name, value) for argument in (f"--{flag}", text)]
    return shlex.join(arguments)


def _format_values(name: str, value: Any) -> list[str]:
    if name in PLACEHOLDERS:
        return [PLACEHOLDERS[name]]
    if name in MODEL_OPTIONS and Path(value).expanduser().is_dir():
        return [Path(value).name]
    if name == "settings":
        return [
            f"{key}={setting if isinstance(setting, str) else json.dumps(setting)}" for key, setting in value.items()
        ]
    if isinstance(value, Mapping):
        return [f"{key}={text}" for key, entry in value.items() for text in _format_values("", entry)]
    return list(map(str, value if isinstance(value, Iterable) and not isinstance(value, str) else [value]))
