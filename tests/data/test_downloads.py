"""Downloads, from a server on this machine. No test can reach a real host: the catalog is swapped out."""

import hashlib
import io
import tarfile
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

import embedkit
from embedkit import EmbedkitError
from embedkit.catalog.benchmarks import BENCHMARKS, Download
from embedkit.data.downloads import checksum, unpack
from tests.miniatures import miniature

CONTENT = np.random.default_rng(0).bytes(30_000)


class Handler(BaseHTTPRequestHandler):
    """Serves `server.files`. Each of `server.habits` changes one answer, in turn."""

    def do_GET(self):
        first, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")
        start = int(first)
        self.server.requests.append((self.path, start))
        habit = self.server.habits.pop(0) if self.server.habits else None
        content = self.server.files.get(self.path)
        if content is None or habit == "refuse":
            return self.send_error(404 if content is None else 503)
        if start and (habit == "no ranges" or (habit == "closed ranges" and not last)):
            return self.send_error(400)
        if start >= len(content):
            return self.send_error(416)
        start = 0 if habit == "ignore range" else start
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(content) - start)
        self.end_headers()
        self.wfile.write(content[start : start + 10_000 if habit == "hang up" else None])

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch):
    """The real catalog, with each source turned into /FILE/NUMBER on this server."""
    monkeypatch.setenv("no_proxy", "*")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.habits, server.requests = {}, [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        for name, benchmark in BENCHMARKS.items():
            local = tuple(
                replace(
                    item, sources=tuple(f"{server.url}/{item.file}/{at}" for at in range(len(item.sources)))
                )
                for item in benchmark.downloads
            )
            monkeypatch.setitem(BENCHMARKS, name, replace(benchmark, downloads=local))
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        yield server
        server.shutdown()


def sha256(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def offer(server, name, files):
    """Make `files` the benchmark's downloads, and serve them from each of its sources."""
    items = []
    for item, content in zip(BENCHMARKS[name].downloads, files, strict=True):
        server.files |= {url.removeprefix(server.url): content for url in item.sources}
        items.append(replace(item, size=len(content), checksum=sha256(content)))
    BENCHMARKS[name] = replace(BENCHMARKS[name], downloads=tuple(items))


@pytest.fixture
def fetch(server, tmp_path):
    """Downloads one plain file that has the sources /0 and /1, and returns its bytes."""
    server.files |= {"/0": CONTENT, "/1": CONTENT}
    sources = f"{server.url}/0", f"{server.url}/1"
    item = Download("file", len(CONTENT), sha256(CONTENT), sources, mirror_checksum=sha256(b"mirrored"))
    BENCHMARKS["multinli"] = replace(BENCHMARKS["multinli"], downloads=(item,))
    return lambda: (embedkit.download("multinli", tmp_path) / "file").read_bytes()


def packed(members, kind):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") if kind == "zip" else tarfile.open(None, "w:gz", stream) as archive:
        for name, content in members.items():
            if kind == "zip":
                entry = zipfile.ZipInfo(name)
                entry.external_attr = (0o120777 if content is None else 0o100644) << 16
                archive.writestr(entry, content or "..")
            else:
                entry = tarfile.TarInfo(name)
                entry.type, entry.size = (
                    (tarfile.SYMTYPE, 0) if content is None else (tarfile.REGTYPE, len(content))
                )
                archive.addfile(entry, io.BytesIO(content))
    return stream.getvalue()


def files_under(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def distributed(name, folder):
    """A miniature as the files that the catalog lists."""
    files = files_under(miniature(name, folder))
    plain = {path.rpartition("/")[2]: content for path, content in files.items()}
    for item in BENCHMARKS[name].downloads:
        yield packed(files, item.file.rpartition(".")[2]) if item.contents else plain[item.file]


@pytest.mark.parametrize("name", ["waterbirds", "civilcomments", "civilcomments-wilds", "multinli"])
def test_what_is_downloaded_can_be_read(name, server, cli, tmp_path):
    offer(server, name, distributed(name, tmp_path / "source"))
    status, output, messages = cli("download", name)
    assert status == 0 and BENCHMARKS[name].licence in messages
    facts = embedkit.inspect(output.split()[-1])
    assert facts["groups"] == embedkit.inspect(f"{name}:source")["groups"] and not facts["missing_pictures"]
    assert not [path for path in (tmp_path / "data").rglob("*") if path.suffix in (".gz", ".zip", ".part")]
    server.requests.clear()
    assert cli("download", name)[0] == 0 and not server.requests


def test_celeba_is_asked_for_then_checked_and_unpacked(server, cli, tmp_path):
    status, _, messages = cli("download", "celeba", "-o", "faces")
    assert status == 1 and str(tmp_path / "faces") in messages
    items = BENCHMARKS["celeba"].downloads
    assert all(item.file in messages and item.checksum in messages for item in items)
    files = list(distributed("celeba", tmp_path / "source"))
    offer(server, "celeba", files)
    for item, content in zip(items, files, strict=True):
        (tmp_path / "faces" / item.file).write_bytes(content)
    assert cli("download", "celeba", "-o", "faces")[0] == 0
    assert embedkit.inspect("celeba:faces")["missing_pictures"] == 0
    assert (tmp_path / "faces" / items[0].file).exists() and not server.requests


@pytest.mark.parametrize(
    ("habits", "requests"),
    [
        (["hang up", "hang up"], [("/0", 0), ("/0", 10_000), ("/0", 20_000)]),
        (["hang up", "ignore range"], [("/0", 0), ("/0", 10_000)]),
        (["refuse"], [("/0", 0), ("/1", 0)]),
        (["hang up", "refuse"], [("/0", 0), ("/0", 10_000), ("/1", 0)]),
    ],
)
def test_a_faltering_source_is_resumed_or_passed_over(habits, requests, fetch, server, tmp_path):
    server.habits += habits
    assert fetch() == CONTENT and server.requests == requests
    assert not list(tmp_path.glob(".*.part"))


@pytest.fixture
def part(fetch, server, tmp_path):
    """What a download that failed a third of the way leaves behind."""
    server.habits += ["hang up", "refuse", "refuse"]
    with pytest.raises(EmbedkitError, match=r"(?s)again to resume.*/0: HTTP 503.*/1: HTTP 503"):
        fetch()
    assert not (tmp_path / "file").exists()
    server.requests.clear()
    return next(tmp_path.glob(".*.part"))


@pytest.mark.parametrize(
    ("left", "starts"),
    [(None, [10_000]), (CONTENT, []), (b"wrong", [5, 0]), (CONTENT[::-1], [30_000, 0])],
    ids=["a third", "all", "spoilt", "spoilt and whole"],
)
def test_the_next_run_builds_on_a_sound_part_only(left, starts, part, fetch, server):
    if left:
        part.write_bytes(left)
    assert fetch() == CONTENT and server.requests == [("/0", start) for start in starts]


def test_a_wrong_checksum_is_never_kept(fetch, server, tmp_path, caplog):
    server.files |= {"/0": b"<html>Try later</html>", "/1": CONTENT + b"more"}
    with pytest.raises(EmbedkitError, match="fails its checksum"):
        fetch()
    assert not list(tmp_path.glob("*file*"))
    server.files["/1"] = b"mirrored"
    assert fetch() == b"mirrored" and "a mirror's copy" in caplog.text


def test_the_users_own_file_is_never_replaced(fetch, tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(EmbedkitError, match="Move it away"):
        fetch()
    assert (tmp_path / "file").read_text() == "mine"


def test_checksums_equal_those_of_other_tools(tmp_path):
    (path := tmp_path / "file").write_bytes(b"hello\n")
    assert checksum(path, "git-blob") == "git-blob:ce013625030ba8dba906f756967f9e9ca394464a"
    assert checksum(path, "md5") == "md5:b1946ac92492d2347c6235b4d2611184"


@pytest.mark.parametrize("kind", ["zip", "tar.gz"])
class TestUnpacking:
    def unpacked(self, folder, kind, content):
        (archive := folder / f"archive.{kind}").write_bytes(content)
        (folder / "out").mkdir()
        unpack(archive, ["kept"], folder / "out")
        return files_under(folder / "out")

    def test_only_what_is_wanted_is_kept(self, kind, tmp_path):
        members = {"./top/kept/a": b"a", "top/other": b"b", "__MACOSX/top/kept/._a": b"c"}
        assert self.unpacked(tmp_path, kind, packed(members, kind)) == {"kept/a": b"a"}

    @pytest.mark.parametrize("name", ["kept/../../stray", "kept\\..\\..\\stray", "{}/stray", "kept/link"])
    def test_nothing_lands_outside(self, name, kind, tmp_path):
        members = {"kept/a": b"a", name.format(tmp_path): None if name == "kept/link" else b"b"}
        with pytest.raises(EmbedkitError, match="nothing was unpacked"):
            self.unpacked(tmp_path, kind, packed(members, kind))
        assert list(files_under(tmp_path)) == [f"archive.{kind}"]

    def test_a_damaged_archive_leaves_nothing(self, kind, tmp_path):
        with pytest.raises(EmbedkitError, match="damaged"):
            self.unpacked(tmp_path, kind, packed({"kept/a": b"a", "kept/b": CONTENT}, kind)[:20_000])
        assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    ("habit", "starts"), [("closed ranges", [0, 10_000, 10_000]), ("no ranges", [0, 10_000, 10_000, 0])]
)
def test_a_server_that_refuses_an_open_range_still_gives_the_file(server, fetch, habit, starts):
    server.habits = ["hang up", habit, habit]
    assert fetch() == CONTENT and server.requests == [("/0", start) for start in starts]
