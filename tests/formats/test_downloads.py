"""URLs and `hf://` paths, against a server on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow.parquet
import pytest

import lit_adapt

COMMIT = "a" * 40


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = self.path.partition("?")[0]
        if (content := self.server.files.get(path)) is None:
            return self.send_error(404)
        self.send_response(200)
        headers = {
            "Content-Length": len(content),
            "ETag": hashlib.sha256(content).hexdigest(),
            "X-Repo-Commit": COMMIT,
        }
        for name, value in (headers | self.server.headers).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD() or b"")

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(project_directory, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {"/train.jsonl": Path("train.jsonl").read_bytes()}
        server.headers = {}
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_url_trains_as_its_file_does_and_its_secret_is_not_saved(server, base_overrides):
    local_results = lit_adapt.train(None, [*base_overrides, "arms=[tfidf]"])
    remote_results = lit_adapt.train(
        None, [*base_overrides, "arms=[tfidf]", f"task.train={server.url}/train.jsonl?key=s3cret"]
    )
    assert all(stage["reused"] for stage in remote_results["stages"])
    assert remote_results["arms"] == local_results["arms"]
    assert not any(b"s3cret" in path.read_bytes() for path in Path().rglob("*") if path.is_file())


@pytest.mark.parametrize("headers", [{}, {"ETag": None}])
def test_a_changed_file_is_downloaded_again_and_the_cached_copy_is_used_offline(server, run_cli, headers):
    server.headers = headers | {"Content-Disposition": 'attachment; filename="../rows.csv"'}
    for row_count in (1, 2, 1, 3):
        server.files["/export"] = b"text,label\n" + b"one,a\n" * row_count
        summary = json.loads(run_cli("inspect", f"task.train={server.url}/export", "--json")[1])["train"]
        assert summary["rows"] == row_count
        assert Path(summary["file"]).resolve().is_relative_to(Path("runs/.cache/downloads").resolve())
    server.shutdown()
    server.server_close()
    _, stdout, stderr = run_cli("inspect", f"task.train={server.url}/export", "--json")
    assert json.loads(stdout)["train"]["rows"] == 3
    assert "cached copy" in stderr


@pytest.mark.parametrize(
    ("name", "headers", "message"),
    [
        ("missing.csv", {}, "Not Found"),
        ("train.jsonl", {"Content-Type": "text/html"}, "web page"),
        ("train.jsonl", {"Content-Length": 10**6}, "is incomplete"),
    ],
)
def test_an_invalid_download_is_rejected_and_not_cached(server, run_cli, name, headers, message):
    server.headers = headers
    status, _, stderr = run_cli("inspect", f"task.train={server.url}/{name}?key=s3cret")
    assert status == 2
    assert message in stderr
    assert "s3cret" not in stderr
    assert not [path for path in Path("runs").rglob("*") if path.is_file()]


def get_hub_environment(server):
    """Return the environment of a subprocess whose hub is `server`. The client reads it on import."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    return environment | {"HF_ENDPOINT": server.url, "HF_HOME": "hub", "HF_HUB_DISABLE_TELEMETRY": "1"}


@pytest.mark.slow
def test_hub_paths_name_a_file_or_a_glob(server):
    files = {
        "data/train.jsonl": server.files["/train.jsonl"],
        "text/a.txt": b"one\ntwo\n",
        "text/b.txt": b"three\n",
    }
    for revision in ("main", COMMIT):
        server.files |= {f"/datasets/lab/notes/resolve/{revision}/{name}": files[name] for name in files}
        tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": "0" * 40} for name in files]
        repository_info = {
            "id": "lab/notes",
            "sha": COMMIT,
            "siblings": [{"rfilename": name} for name in files],
        }
        server.files[f"/api/datasets/lab/notes/tree/{revision}"] = json.dumps(tree).encode()
        server.files[f"/api/datasets/lab/notes/revision/{revision}"] = json.dumps(repository_info).encode()
    environment = get_hub_environment(server)

    def run_inspect(*overrides):
        command = [sys.executable, "-m", "lit_adapt", "inspect", "--json", *overrides]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    repository = "hf://datasets/lab/notes"
    process = run_inspect(
        f"task.train={repository}/data/train.jsonl", f"domain.files={repository}/text/*.txt"
    )
    assert process.returncode == 0, process.stderr
    assert [entry["rows"] for entry in json.loads(process.stdout).values()] == [90, 3]
    assert "error: Cannot download" in run_inspect(f"task.train={repository}/missing.csv").stderr


DATASET_CARD = """---
configs:
- config_name: short
  data_files:
  - {split: train, path: short/train-*}
  - {split: test, path: short/test-*}
dataset_info:
  config_name: short
  features:
  - {name: text, dtype: string}
  - {name: label, dtype: {class_label: {names: {'0': sad, '1': glad}}}}
---
"""
INSPECT_SCRIPT = """
import sys
from lit_adapt.cli import main
for override in sys.argv[1:]:
    print(main(["inspect", "--json", override]), end="\\0")
"""


def serve_repository(server, repository, files):
    """Serve `files` as the data set `repository`, at the revision `COMMIT`."""
    api_path = f"/api/datasets/{repository}"
    server.files |= {f"/datasets/{repository}/resolve/{COMMIT}/{name}": files[name] for name in files}
    entries = [{"type": "file", "path": name, "size": len(files[name]), "oid": "0" * 40} for name in files]
    directory_entry = {"type": "directory", "path": "short", "oid": "0" * 40}
    responses = {
        f"{api_path}/revision/{COMMIT}": {"id": repository, "sha": COMMIT},
        f"{api_path}/tree/{COMMIT}": [directory_entry, *entries[:1]],
        f"{api_path}/tree/{COMMIT}/short": entries[1:],
        f"{api_path}/paths-info/{COMMIT}": [],
    }
    server.files |= {path: json.dumps(content).encode() for path, content in responses.items()}


@pytest.mark.slow
def test_hub_dataset_id_gives_its_split_with_label_names_and_runs_no_script(server):
    pytest.importorskip("datasets")
    files = {"README.md": DATASET_CARD.encode()}
    for name, label_ids in {"train-0": [0, 1, 1], "train-1": [1], "test-0": [0]}.items():
        pyarrow.parquet.write_table(
            pyarrow.table({"text": [name] * len(label_ids), "label": label_ids}), name
        )
        files[f"short/{name}.parquet"] = Path(name).read_bytes()
    serve_repository(server, "lab/moods", files)
    serve_repository(server, "lab/coded", files | {"coded.py": b"open('executed', 'w').close()"})
    # With a fixed revision and no download count, `datasets` sends requests to HF_ENDPOINT only.
    environment = get_hub_environment(server) | {"HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    names = ["moods@{}:short:train", "moods@{}:test", "moods@{}:train[1:3]", "moods@{}:dev", "coded@{}:train"]
    overrides = [f"task.train=hf://datasets/lab/{name.format(COMMIT)}" for name in names]
    command = [sys.executable, "-c", INSPECT_SCRIPT, *overrides]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    outputs = process.stdout.split("\0")
    assert [output[-1] for output in outputs[:-1]] == [*"00022"], process.stderr
    label_counts = [json.loads(output[:-1])["train"]["labels"] for output in outputs[:3]]
    assert label_counts == [{"glad": 3, "sad": 1}, {"sad": 1}, {"glad": 2}]
    assert 'Unknown split "dev"' in process.stderr
    assert "scripts are no longer supported" in process.stderr
    assert not Path("executed").exists()
