"""An upper bound for the Hugging Face Hub client's metadata timeout."""

import os
import sys

TIMEOUT_VARIABLE = "HF_HUB_ETAG_TIMEOUT"
MAX_TIMEOUT_SECONDS = 3600


def limit_hub_timeout() -> None:
    """Lower `HF_HUB_ETAG_TIMEOUT` to `MAX_TIMEOUT_SECONDS` for this process, without importing `huggingface_hub`.

    Some package mirrors set it to years. `huggingface_hub` 2 then fails every download with "timeout is too large".
    """
    value = os.environ.get(TIMEOUT_VARIABLE, "")
    if value.isdecimal() and int(value) > MAX_TIMEOUT_SECONDS:
        os.environ[TIMEOUT_VARIABLE] = str(MAX_TIMEOUT_SECONDS)
        # The library reads the variable once, on import, and the caller may have imported it first.
        if constants := sys.modules.get("huggingface_hub.constants"):
            setattr(constants, TIMEOUT_VARIABLE, MAX_TIMEOUT_SECONDS)
