"""Run a study over the network: `provision`, `serve`, `join` and `run`. They need the extra `wardround[network]`."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from wardround.errors import ConfigurationError

if TYPE_CHECKING:
    from wardround.api.network.join import join
    from wardround.api.network.provision import provision
    from wardround.api.network.run import run
    from wardround.api.network.serve import serve

__all__ = ["join", "provision", "run", "serve"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'wardround.network' has no attribute {name!r}")
    if not find_spec("nvflare"):
        raise ConfigurationError(
            "The network needs NVFLARE, which is not installed. Run `pip install '.[network]'` in wardround's "
            "source directory."
        )
    return getattr(import_module(f"wardround.api.network.{name}"), name)


def __dir__() -> list[str]:
    return __all__
