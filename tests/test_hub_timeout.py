import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("imports", "value", "expected"),
    [
        ("wardround, huggingface_hub.constants", "1500000000", 3600),
        ("huggingface_hub.constants, wardround", "1500000000", 3600),
        ("wardround, huggingface_hub.constants", "45", 45),
    ],
)
def test_import_limits_hub_timeout(imports, value, expected):
    script = f"import {imports}; print(huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT)"
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"HF_HUB_ETAG_TIMEOUT": value})
    assert int(output) == expected
