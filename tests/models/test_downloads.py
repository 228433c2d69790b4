"""Retries and offline use, with the real clients against a server on the loopback interface."""

import hashlib
import io
import json
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_api
from tiny_models import IMAGES

from pytest_leakage import LeakageError
from pytest_leakage.models import ArcFace, FaceNet, HuggingFace
from pytest_leakage.models.hub import download_model

REPOSITORY, COMMIT = "team/model", "a" * 40


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers = self.server.failures.pop(0) if self.server.failures else (200, {})
        body = self.build_body() if status == 200 else b""
        self.send_response(status)
        etag = hashlib.sha256(body).hexdigest()
        headers = headers | {"Content-Length": len(body), "ETag": etag, "X-Repo-Commit": COMMIT}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def build_body(self):
        files = self.server.files
        if "/tree/" in self.path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": COMMIT}
                for name, data in files.items()
            ]
            return json.dumps(tree).encode()
        if self.path.startswith("/api/"):
            return json.dumps({"id": REPOSITORY, "sha": COMMIT}).encode()
        return files[self.path.rpartition("/")[2]]

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `files` after the responses in `failures`. Retries add to `delays` and do not wait."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.url, server.failures, server.delays = (
            f"http://127.0.0.1:{server.server_port}",
            [],
            [],
        )
        server.files = dict.fromkeys(["config.json", "model.safetensors", "tokenizer.json"], b"{}")
        clock = SimpleNamespace(sleep=server.delays.append)
        monkeypatch.setattr("pytest_leakage.utils.downloads.time", clock)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
        huggingface_hub.close_session()


@pytest.mark.parametrize(
    ("failures", "expected_delays"),
    [
        ([(429, {})], [1]),
        ([(503, {}), (429, {"Retry-After": 30})], [1, 30]),
        ([(429, {"RateLimit": '"api";r=0;t=55'})], [55]),
        ([(429, {"Retry-After": 86400})], [300]),
    ],
)
def test_transient_hub_error_is_retried(server, failures, expected_delays):
    server.failures += failures
    directory = download_model(REPOSITORY, None)
    assert {path.name for path in directory.iterdir()} == {"config.json", "model.safetensors"}
    assert server.delays == expected_delays


@pytest.mark.parametrize(("status", "retry_count"), [(429, 4), (401, 0), (404, 0)])
def test_persistent_hub_error_is_reported(server, status, retry_count):
    server.failures += [(status, {})] * 9
    with pytest.raises(LeakageError, match="could not be downloaded"):
        download_model(REPOSITORY, None)
    assert len(server.delays) == retry_count


@pytest.mark.parametrize("failure_count", [1, 3])
def test_rate_limit_is_retried_when_only_the_config_is_cached(server, failure_count):
    huggingface_hub.hf_hub_download(REPOSITORY, "config.json")
    server.failures += [(429, {})] * failure_count
    assert (download_model(REPOSITORY, None) / "model.safetensors").exists()


def test_offline_cache_needs_only_the_files_that_are_loaded(server, monkeypatch, request):
    pytest.importorskip("transformers")
    used_files = {
        path.name: path.read_bytes() for path in request.getfixturevalue("vit")[0].iterdir()
    }
    server.files = used_files | dict.fromkeys(["tokenizer.json", "open_clip.safetensors"], b"{}")
    huggingface_hub.snapshot_download(REPOSITORY, allow_patterns=list(used_files))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert HuggingFace(REPOSITORY)(IMAGES).shape == (6, 32)
    assert not server.delays


def test_offline_cache_without_weights_is_an_error(server, monkeypatch):
    huggingface_hub.snapshot_download(REPOSITORY, allow_patterns="*.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(LeakageError, match="could not be downloaded"):
        download_model(REPOSITORY, None)


def test_facenet_download_is_retried(server, tmp_path, monkeypatch):
    pytest.importorskip("torch").save({}, checkpoint := io.BytesIO())
    server.files, server.failures = (
        {"20180402-114759-vggface2.pt": checkpoint.getvalue()},
        [(429, {})],
    )
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr("pytest_leakage.models.facenet.RELEASE_URL", server.url)
    assert FaceNet().get_weight_files()[0].read_bytes() == checkpoint.getvalue()
    assert server.delays == [1]


def test_arcface_download_is_retried(server, tmp_path, monkeypatch):
    storage = pytest.importorskip("insightface.utils.storage")
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as pack:
        pack.writestr("model.onnx", b"graph")
    server.files, server.failures = {"buffalo_l.zip": archive.getvalue()}, [(429, {})]
    monkeypatch.setattr(storage, "MODEL_ZOO_RELEASE_DOWNLOAD_URL", f"{server.url}/")
    assert ArcFace(root=tmp_path).get_weight_files()[0].read_bytes() == b"graph"
    assert server.delays == [1]
