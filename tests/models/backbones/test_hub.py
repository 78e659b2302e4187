"""Downloads, against a mock hub on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest
import safetensors.numpy

from keras_ensemblekit.errors import InputError
from keras_ensemblekit.models.backbones import hub

OLD_COMMIT = "a" * 40
NEW_COMMIT = "b" * 40
FAILURES = {
    "gated": (401, {"X-Error-Code": "GatedRepo"}),
    "mistyped": (401, {"X-Error-Code": "RepoNotFound"}),
    "limited": (429, {}),
    "broken": (500, {}),
}


def create_files(version):
    return {
        "config.json": json.dumps({"version": version}).encode(),
        "model.safetensors": safetensors.numpy.save({"version": np.array([version], "float32")}),
    }


class MockHubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        _, _, name, _, revision, file_name = self.path.split("/")
        commit = self.server.references.get(revision, revision)
        content = self.server.commits.get(commit, {}).get(file_name, b"")
        if name in FAILURES:
            (status, headers), content = FAILURES[name], b""
        elif commit not in self.server.commits:
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif not content:
            status, headers = 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
        else:
            status, headers = (
                200,
                {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()},
            )
        self.send_response(status)
        for header in {**headers, "Content-Length": len(content)}.items():
            self.send_header(*header)
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.commits = {OLD_COMMIT: create_files(1), NEW_COMMIT: create_files(2)}
        server.references = {"main": NEW_COMMIT, "v1": OLD_COMMIT}
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # The client's retry delays.
        monkeypatch.delenv(hub.WEIGHTS_DIRECTORY_VARIABLE, raising=False)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def read_versions(files):
    with files.open_checkpoint() as read_tensor:
        return files.config["version"], read_tensor("version").item()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/gated", "is gated. Request access"),
        ("owner/mistyped", "does not exist, or is private"),
        ("owner/limited", "rate limit"),
        ("owner/broken", "HTTP 500"),
        ("owner/model@v9", "no branch, tag or commit 'v9'"),
        ("owner/model/tree/main", "must have the form hf://OWNER/NAME"),
    ],
)
def test_failed_download_names_the_cause(name, message):
    with pytest.raises(InputError, match=message) as raised:
        hub.find_model_files(f"hf://{name}")
    assert "connection" not in str(raised.value)


@pytest.mark.parametrize(("suffix", "version"), [("", 2), ("@v1", 1), (f"@{OLD_COMMIT}", 1)])
def test_revision_selects_the_commit(suffix, version):
    assert read_versions(hub.find_model_files(f"hf://owner/model{suffix}")) == (version, version)


def test_all_files_come_from_one_commit_when_the_branch_moves(server):
    server.references["main"] = OLD_COMMIT
    hub.find_model_files("hf://owner/model")
    server.references["main"] = NEW_COMMIT
    assert read_versions(hub.find_model_files("hf://owner/model")) == (1, 1)


@pytest.mark.parametrize("name", hub.SHORT_NAMES)
def test_short_name_is_pinned_to_a_commit(server, name):
    server.commits[hub.SHORT_NAMES[name].revision] = create_files(3)
    assert read_versions(hub.find_model_files(name)) == (3, 3)


def test_cached_model_loads_offline_without_a_preprocessor_config(go_offline, capsys):
    read_versions(hub.find_model_files("hf://owner/model"))
    go_offline()
    files = hub.find_model_files("hf://owner/model")
    assert files.read_preprocessor_config() == {}
    assert read_versions(files) == (2, 2)
    assert "default normalization" in capsys.readouterr().err


def test_weights_directory_serves_several_models_offline(go_offline, monkeypatch):
    go_offline()
    message = "no connection.*DIRECTORY/dinov2-small and set ENSEMBLEKIT_WEIGHTS"
    with pytest.raises(InputError, match=message):
        hub.find_model_files("dinov2-small")
    directories = {
        "dinov2-small": "dinov2-small",
        "efficientnet-b0": "efficientnet_b0.ra_in1k",
        "hf://owner/model": "model",
    }
    monkeypatch.setenv("ENSEMBLEKIT_WEIGHTS", "weights")
    for version, (name, directory) in enumerate(directories.items()):
        Path("weights", directory).mkdir(parents=True)
        for file_name, content in create_files(version).items():
            Path("weights", directory, file_name).write_bytes(content)
        assert read_versions(hub.find_model_files(name)) == (version, version)


def test_mistyped_weights_directory_is_rejected(monkeypatch):
    monkeypatch.setenv("ENSEMBLEKIT_WEIGHTS", "wieghts")
    with pytest.raises(InputError, match="must name a directory. Received: wieghts"):
        hub.find_model_files("dinov2-small")


def test_huge_timeout_does_not_overflow(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    assert read_versions(hub.find_model_files("hf://owner/model")) == (2, 2)
