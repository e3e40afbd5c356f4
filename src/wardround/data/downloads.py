"""Download MedMNIST data sets by name into the cache, and verify their published checksums."""

import hashlib
import os
import re
from pathlib import Path

from wardround.errors import DataError, format_list
from wardround.log import get_logger
from wardround.progress import track_progress
from wardround.storage import get_cache_directory, write_atomically

logger = get_logger(__name__)

BASE_URL = "https://zenodo.org/records/10519652/files"
MIRROR_VARIABLE = "WARDROUND_MEDMNIST_URL"
TIMEOUT_SECONDS = 30
MAX_DOWNLOAD_BYTES = 2 * 2**30

# The 28 px files of MedMNIST 3.0, from medmnist/info.py.
MD5_BY_NAME = {
    "bloodmnist": "7053d0359d879ad8a5505303e11de1dc",
    "breastmnist": "750601b1f35ba3300ea97c75c52ff8f6",
    "chestmnist": "02c8a6516a18b556561a56cbdd36c4a8",
    "dermamnist": "0744692d530f8e62ec473284d019b0c7",
    "octmnist": "c68d92d5b585d8d81f7112f81e2d0842",
    "organamnist": "68e3f8846a6bd62f0c9bf841c0d9eacc",
    "organcmnist": "b9ceb9546e10131b32923c5bbeaea2b1",
    "organsmnist": "9ab87b696fb54e2a387ebe992d6ed5f1",
    "pathmnist": "a8b06965200029087d5bd730944a56c1",
    "pneumoniamnist": "28209eda62fecd6e6a2d98b1501bb15f",
    "retinamnist": "bd4c0672f1bba3e3a89f0e4e876791e4",
    "tissuemnist": "ebe78ee8b05294063de985d821c1c34b",
}


def is_medmnist_name(name: str) -> bool:
    """Return whether `name` has the form of a MedMNIST data set's name."""
    return bool(re.fullmatch(r"[a-z]+mnist(3d)?(_\d+)?", name.lower()))


def download_medmnist(name: str) -> Path:
    """Return the cached archive of the data set `name`, downloading it if necessary."""
    name = name.lower()
    if "mnist3d" in name:
        raise DataError(
            f"{name} contains volumes, which are not supported. Choose from {format_list(MD5_BY_NAME, 50)}."
        )
    if name not in MD5_BY_NAME:
        raise DataError(
            f"There is no file {name}, and no data set of that name to download. Give the path of its .npz file, "
            f"or choose from {format_list(MD5_BY_NAME, 50)}."
        )
    path = get_cache_directory() / "medmnist" / f"{name}.npz"
    if not path.is_file():
        url = f"{(os.environ.get(MIRROR_VARIABLE) or BASE_URL).rstrip('/')}/{name}.npz?download=1"
        logger.warning(f"Downloading {url} to {path}.")
        with write_atomically(path) as temporary_path:
            if _download_file(url, temporary_path) != MD5_BY_NAME[name]:
                raise DataError(
                    f"The download from {url} does not match the published checksum and was deleted. "
                    "Try again, or download the .npz file yourself and give its path."
                )
    return path


def _download_file(url: str, path: Path) -> str:
    """Write the response body of `url` to `path`, through the environment's proxy if it names one. Return the MD5."""
    import urllib3

    from wardround.http_client import create_pool, create_retry

    md5 = hashlib.md5(usedforsecurity=False)
    try:
        pool = create_pool(url, use_proxy=True)
        with (
            pool,
            pool.request(
                "GET", url, timeout=TIMEOUT_SECONDS, retries=create_retry(), preload_content=False
            ) as response,
        ):
            if response.status != 200:
                raise urllib3.exceptions.HTTPError(f"HTTP {response.status}")
            megabyte_count = -(-int(response.headers.get("Content-Length", 0)) // 10**6)
            with path.open("wb") as file, track_progress("Downloading megabytes", megabyte_count) as advance:
                while file.tell() < MAX_DOWNLOAD_BYTES and (chunk := response.read(10**6)):
                    file.write(chunk)
                    md5.update(chunk)
                    advance(1)
    except (OSError, ValueError, urllib3.exceptions.HTTPError) as error:
        raise DataError(
            f"{url} could not be downloaded ({error}). Check the connection and try again, or download the .npz file "
            "on another machine and give its path."
        ) from None
    return md5.hexdigest()
