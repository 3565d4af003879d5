"""A model from the Hub gives the same features offline, or a refusal. The Hub here is a server on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import numpy as np
import pytest

from embedkit import EmbedkitError
from embedkit.models.loaders import hub
from tests.architectures import extracted, single_texts, tiny_model
from tests.models.test_sentence_models import sentence_model

NAME, REVISION = "owner/model", "a" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        folder = self.server.folder
        self.server.requests.append(self.path)
        if not self.server.online:
            return  # closes the connection with no answer
        files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        listing = {"id": NAME, "sha": REVISION, "siblings": [{"rfilename": file} for file in files]}
        file = self.path.partition("/resolve/")[2].partition("/")[2]
        body = (folder / file).read_bytes() if file else json.dumps(listing).encode()
        self.send_response(200)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", REVISION)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `tmp_path / "model"` while `online` holds, into an empty cache."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as made:
        made.folder, made.online, made.requests = tmp_path / "model", True, []
        address = f"http://127.0.0.1:{made.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", address)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        huggingface_hub.close_session()  # a client reads the proxy settings when it is made
        threading.Thread(target=made.serve_forever, args=(0.01,), daemon=True).start()
        yield made
        made.shutdown()
        huggingface_hub.close_session()


def disconnect(server):
    server.online, server.requests = False, []
    hub._complete.clear()


@pytest.mark.parametrize("sentences", [True, False])
def test_offline_gives_the_same_features_after_one_attempt(sentences, server, tmp_path):
    manifest, _ = single_texts(tmp_path)
    sentence_model(tmp_path, "prompt") if sentences else tiny_model(tmp_path / "model", "BertModel")
    (tmp_path / "model/pytorch_model.bin").write_text("the same weights in another format")
    expected = extracted(manifest, tmp_path / "model", tmp_path / "local").values[:]
    assert np.array_equal(extracted(manifest, f"hf:{NAME}", tmp_path / "online").values[:], expected)
    assert not [path for path in server.requests if path.endswith(".bin")]
    disconnect(server)
    assert np.array_equal(extracted(manifest, f"hf:{NAME}", tmp_path / "offline").values[:], expected)
    assert len(server.requests) == 1


@pytest.mark.parametrize("by_embedkit", [True, False])
@pytest.mark.parametrize(
    "file", ["modules.json", "config_sentence_transformers.json", "1_Pooling/config.json"]
)
def test_an_incomplete_download_is_refused_offline_and_completed_online(by_embedkit, file, server, tmp_path):
    manifest, _ = single_texts(tmp_path)
    expected = extracted(manifest, sentence_model(tmp_path, "prompt"), tmp_path / "local").values[:]
    folder = hub.local_folder(NAME)
    (folder / file).unlink()
    if not by_embedkit:
        shutil.rmtree(folder.parents[1] / "embedkit")
    disconnect(server)
    with pytest.raises(EmbedkitError, match=f"incomplete: it has no {file}"):
        extracted(manifest, f"hf:{NAME}", tmp_path)
    server.online = True
    assert np.array_equal(extracted(manifest, f"hf:{NAME}", tmp_path).values[:], expected)


def test_a_model_that_was_never_downloaded(server, tmp_path):
    disconnect(server)
    with pytest.raises(EmbedkitError, match="has not been downloaded"):
        extracted(single_texts(tmp_path)[0], f"hf:{NAME}", tmp_path)
    assert len(server.requests) == 1
