"""Train one diagnostic classifier across hospitals, from images and notes that never leave them.

Every command has a function of the same name here. Each is imported on first use, to keep `import wardround` fast.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wardround.errors import (
    ConfigurationError,
    DataError,
    EncoderError,
    FileFormatError,
    PrivacyError,
    ProtocolError,
    WardroundError,
)
from wardround.hub_timeout import limit_hub_timeout

if TYPE_CHECKING:
    from wardround import network
    from wardround.api.adapt import adapt
    from wardround.api.audit import audit
    from wardround.api.check import check
    from wardround.api.combine import combine
    from wardround.api.contribute import contribute
    from wardround.api.demo import demo
    from wardround.api.describe import describe
    from wardround.api.enroll import enroll
    from wardround.api.evaluate import evaluate
    from wardround.api.explain import explain
    from wardround.api.hardware import hardware
    from wardround.api.init import init
    from wardround.api.inspect import inspect
    from wardround.api.ledger import ledger
    from wardround.api.notes import notes
    from wardround.api.predict import predict
    from wardround.api.prepare import prepare
    from wardround.api.price import price
    from wardround.api.reproduce import reproduce
    from wardround.api.roster import roster
    from wardround.api.simulate import simulate
    from wardround.api.withdraw import withdraw
    from wardround.models.model import Model
    from wardround.study import Study

# fmt: off
__all__ = [
    "ConfigurationError", "DataError", "EncoderError", "FileFormatError", "Model", "PrivacyError", "ProtocolError",
    "Study", "WardroundError", "adapt", "audit", "check", "combine", "contribute", "demo", "describe", "enroll",
    "evaluate", "explain", "hardware", "init", "inspect", "ledger", "network", "notes", "predict", "prepare", "price",
    "reproduce", "roster", "simulate", "withdraw",
]
# fmt: on

_CLASS_MODULES = {"Model": "wardround.models.model", "Study": "wardround.study"}

limit_hub_timeout()


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'wardround' has no attribute {name!r}")
    if name == "network":
        return import_module("wardround.network")
    return getattr(import_module(_CLASS_MODULES.get(name, f"wardround.api.{name}")), name)


def __dir__() -> list[str]:
    return __all__
