"""The files of a pretrained model, from Hugging Face or from a directory."""

import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from http import HTTPStatus
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import safetensors
from huggingface_hub import constants
from huggingface_hub import errors as hub_errors

from keras_ensemblekit.errors import InputError, get_first_line

logger = logging.getLogger(__name__)

HUB_PREFIX = "hf://"
WEIGHTS_DIRECTORY_VARIABLE = "ENSEMBLEKIT_WEIGHTS"

CONFIG_FILE_NAME = "config.json"
PREPROCESSOR_FILE_NAME = "preprocessor_config.json"
WEIGHTS_FILE_NAME = "model.safetensors"

# `poll` takes a 32-bit count of milliseconds, so a longer timeout raises `OverflowError`.
_MAX_TIMEOUT_SECONDS = 2_000_000

type ReadTensor = Callable[[str], np.ndarray]


@dataclass(frozen=True)
class Repository:
    """A model repository on Hugging Face, and a branch, tag or commit of it."""

    repository_id: str
    revision: str | None = None

    @property
    def model_name(self) -> str:
        """The repository's name without its owner."""
        return self.repository_id.rpartition("/")[2]


# Each is pinned to a commit, so that a change upstream cannot change a result.
SHORT_NAMES = {
    "dinov2-small": Repository("facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056"),
    "dinov2-base": Repository("facebook/dinov2-base", "f9e44c814b77203eaa57a6bdbbd535f21ede1415"),
    "dinov2-large": Repository("facebook/dinov2-large", "47b73eefe95e8d44ec3623f8890bd894b6ea2d6c"),
    "siglip2-base": Repository(
        "google/siglip2-base-patch16-224", "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2"
    ),
    "efficientnet-b0": Repository(
        "timm/efficientnet_b0.ra_in1k", "1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a"
    ),
    "mobilenetv3-large": Repository(
        "timm/mobilenetv3_large_100.ra_in1k", "96f46a1c52932f27492dff66c72378eb99b443a7"
    ),
}


class HubConnectionError(InputError):
    """A file is not cached, and the hub cannot be reached."""


@dataclass(frozen=True)
class ModelFiles:
    """The files of one model. Those of a repository all come from one commit.

    Attributes:
        name: The name that the user gave, for messages.
        source: A directory, or a repository whose revision is a commit.
        config: The content of `config.json`.
    """

    name: str
    source: Path | Repository
    config: dict[str, Any]

    def read_preprocessor_config(self) -> dict[str, Any]:
        """Return the content of the optional `preprocessor_config.json`, or an empty dict."""
        is_directory = isinstance(self.source, Path)
        fetch = _fetch_file if is_directory else _fetch_optional_file
        if (path := fetch(self.source, PREPROCESSOR_FILE_NAME)) is None:
            _warn_about_default_normalization(self.name)
            return {}
        return json.loads(path.read_bytes())

    @contextmanager
    def open_checkpoint(self, prefix: str = "") -> Iterator[ReadTensor]:
        """Yield a function that reads one float32 tensor, whose stored name may have `prefix`.

        Tensors that are not requested, such as those of a text encoder, are never read.
        """
        path = _fetch_file(self.source, WEIGHTS_FILE_NAME)
        if path is None:
            raise InputError(f"{self.name} has no {WEIGHTS_FILE_NAME}. Other formats are not read.")
        with safetensors.safe_open(path, framework="numpy") as file:
            stored_names = set(file.keys())

            def read_tensor(name: str) -> np.ndarray:
                for stored_name in (name, prefix + name):
                    if stored_name in stored_names:
                        return file.get_tensor(stored_name).astype("float32", copy=False)
                raise InputError(f"{WEIGHTS_FILE_NAME} of {self.name} has no tensor {name!r}.")

            yield read_tensor


def find_model_files(name: str) -> ModelFiles | None:
    """Return the files that `name` refers to, or `None` if it names no model with a config.

    Args:
        name: A directory, a short name, or `hf://OWNER/NAME` with an optional `@REVISION`.
    """
    source = _resolve_source(name)
    if source is None or (config_path := _fetch_file(source, CONFIG_FILE_NAME)) is None:
        return None
    if isinstance(source, Repository):
        # The cache keeps the files of each commit in a directory that is named after it.
        source = replace(source, revision=config_path.parent.name)
    return ModelFiles(name, source, json.loads(config_path.read_bytes()))


def _resolve_source(name: str) -> Path | Repository | None:
    if (directory := Path(name).expanduser()).is_dir():
        return directory
    if name in SHORT_NAMES:
        repository = SHORT_NAMES[name]
    elif name.startswith(HUB_PREFIX):
        repository_id, _, revision = name.removeprefix(HUB_PREFIX).partition("@")
        if revision:  # A directory does not record its revision, so it cannot serve this name.
            return Repository(repository_id, revision)
        repository = Repository(repository_id)
    else:
        return None
    return _find_local_copy(repository) or repository


def _find_local_copy(repository: Repository) -> Path | None:
    weights_directory = os.environ.get(WEIGHTS_DIRECTORY_VARIABLE)
    if not weights_directory:
        return None
    root = Path(weights_directory).expanduser()
    if not root.is_dir():
        raise InputError(
            f"{WEIGHTS_DIRECTORY_VARIABLE} must name a directory. Received: {weights_directory}"
        )
    directory = root / repository.model_name
    return directory if (directory / CONFIG_FILE_NAME).is_file() else None


def _fetch_file(source: Path | Repository, file_name: str) -> Path | None:
    """Return the path of a file, downloading it if needed, or `None` if the model has none."""
    if isinstance(source, Path):
        return source / file_name if (source / file_name).is_file() else None
    repository_id, revision = source.repository_id, source.revision
    try:
        # The cache comes first: it needs no connection, and keeps a branch's weights unchanged.
        cached = huggingface_hub.try_to_load_from_cache(repository_id, file_name, revision=revision)
        if cached is not None:  # A path, or a record that the commit has no such file.
            return Path(cached) if isinstance(cached, str) else None
        # The environment's value overrides the `etag_timeout` argument, so it is capped in place.
        constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
        return Path(huggingface_hub.hf_hub_download(repository_id, file_name, revision=revision))
    except hub_errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # The types depend on the HTTP library that the client uses.
        raise _create_download_error(source, error) from error


@cache  # The client retries a failed connection for many seconds, and a commit never changes.
def _fetch_optional_file(repository: Path | Repository, file_name: str) -> Path | None:
    try:
        return _fetch_file(repository, file_name)
    except HubConnectionError:
        return None


@cache  # Each fold builds its own model.
def _warn_about_default_normalization(name: str) -> None:
    logger.warning(
        "%s of %s is not available. Using its architecture's default normalization.",
        PREPROCESSOR_FILE_NAME,
        name,
    )


def _create_download_error(repository: Repository, error: Exception) -> InputError:
    prefix = f"Cannot download {repository.repository_id} from Hugging Face:"
    # The client reports most failed requests as a cache miss, with the failure as its cause.
    is_cache_miss = isinstance(error, hub_errors.LocalEntryNotFoundError)
    cause = (error.__cause__ or error) if is_cache_miss else error
    match cause:
        case hub_errors.HFValidationError():
            reason = f"the name must have the form {HUB_PREFIX}OWNER/NAME[@REVISION]."
        case hub_errors.GatedRepoError():
            reason = (
                "the repository is gated. Request access on its page, then log in with "
                "`hf auth login` or set HF_TOKEN."
            )
        case hub_errors.RepositoryNotFoundError():
            reason = (
                "the repository does not exist, or is private. Check the name. For a private one, "
                "log in with `hf auth login` or set HF_TOKEN."
            )
        case hub_errors.RevisionNotFoundError():
            reason = f"it has no branch, tag or commit {repository.revision!r}."
        case hub_errors.HfHubHTTPError() if (
            cause.response.status_code == HTTPStatus.TOO_MANY_REQUESTS
        ):
            reason = (
                "the rate limit was reached (HTTP 429). Retry in a few minutes, or set HF_TOKEN "
                "for a higher limit."
            )
        case hub_errors.HfHubHTTPError():
            reason = f"the server answered with HTTP {cause.response.status_code}."
        case _ if is_cache_miss:
            return HubConnectionError(
                f"{prefix} no connection ({get_first_line(cause)}). To work offline, copy its "
                f"files to DIRECTORY/{repository.model_name} and set {WEIGHTS_DIRECTORY_VARIABLE}="
                'DIRECTORY, or train from scratch with `model="cnn"`.'
            )
        case _:
            reason = f"{type(cause).__name__}: {get_first_line(cause)}"
    return InputError(f"{prefix} {reason}")
