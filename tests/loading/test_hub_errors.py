"""Loading from a local mock hub, which can return errors or update a branch."""

import hashlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants

import workbench as wb
from tests.support import build_language_model

REPO_ID, OLD_COMMIT, NEW_COMMIT = "owner/model", "1" * 40, "2" * 40
INPUT_IDS = torch.arange(3, 9)[None]


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, (*_, revision, name) = self.server, self.path.split("/")
        commit = hub.branches.get(revision, revision)
        if self.command == "GET":
            hub.branches |= hub.branches_after_download
        path = hub.directory / commit / name
        status = hub.statuses.get(name, 200 if path.is_file() else 404)
        content = path.read_bytes() if status == 200 else b""
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}
        if status == 404:
            headers["X-Error-Code"] = (
                "EntryNotFound" if path.parent.exists() else "RevisionNotFound"
            )
        self.send_response(status)
        for header in (headers | {"Content-Length": len(content)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.directory, server.statuses, server.branches_after_download = tmp_path, {}, {}
        server.branches = {"main": NEW_COMMIT, "v1": OLD_COMMIT}
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between the client's retries
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def publish_commits(hub, format):
    """Save a model at each commit, and return the models' logits by commit."""
    logits = {}
    for eos_token_id, commit in enumerate([OLD_COMMIT, NEW_COMMIT], 7):
        model = build_language_model()
        model.generation_config.eos_token_id = [eos_token_id, 9]
        if format == "float":
            model.save_pretrained(hub.directory / commit)
        else:
            wb.save(model := wb.quantize(model), hub.directory / commit, format=format)
        logits[commit] = model(INPUT_IDS).logits
    return logits


def load_from_hub(format, **options):
    return (wb.load_model if format == "float" else wb.load)(REPO_ID, **options)


FORMATS = ["float", "workbench", "compressed-tensors"]


@pytest.mark.parametrize("format", FORMATS)
def test_revision_selects_the_commit(hub, format):
    logits = publish_commits(hub, format)
    for revision, commit in (None, NEW_COMMIT), ("v1", OLD_COMMIT), (OLD_COMMIT, OLD_COMMIT):
        torch.testing.assert_close(
            load_from_hub(format, revision=revision)(INPUT_IDS).logits, logits[commit]
        )
    with pytest.raises(wb.WorkbenchError, match="no revision 'absent'"):
        load_from_hub(format, revision="absent")


@pytest.mark.parametrize("format", FORMATS)
def test_branch_that_moves_during_a_load_is_resolved_once(hub, format):
    logits = publish_commits(hub, format)
    hub.branches_after_download = {"v1": NEW_COMMIT}
    model = load_from_hub(format, revision="v1")
    torch.testing.assert_close(model(INPUT_IDS).logits, logits[OLD_COMMIT])
    assert model.generation_config.eos_token_id == [7, 9]


@pytest.mark.parametrize("format", ["float", "compressed-tensors"])
@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "model.safetensors"])
@pytest.mark.parametrize("status", [429, 503])
def test_error_message_includes_http_status(hub, format, name, status):
    publish_commits(hub, format)
    hub.statuses[name] = status
    with pytest.raises(wb.WorkbenchError, match=str(status)):
        load_from_hub(format)
