"""Hub ids, against a stand-in for the hub on loopback."""

import hashlib
import http.server
import json
import os
import shutil
import socket
import threading

import pytest

from omnijax.families.sources import open_source
from tests.convert.test_reading import edit_json
from tests.families.checkpoints import CONFIGS
from tests.helpers import run_cli, run_python


@pytest.fixture
def hub(source):
    """Serves the tiny talker as org/talker and its codec as org/codec. Like many mirrors, it cannot list files."""
    edit_json(source / "config.json", audio_tokenizer_name_or_path="org/codec")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            parts = self.path.split("/")
            path = source.parent / parts[2] / parts[-1]
            data = path.read_bytes() if parts[1] == "org" and path.is_file() else b""
            refused = path.with_name(f"{path.name}.403").exists()
            self.send_response(403 if refused else 200 if data else 404)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", f'"{hashlib.sha1(data).hexdigest()}"')
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            return data

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


def environment(tmp_path, port, **more):
    ours = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    return ours | {"HF_HOME": str(tmp_path / "hf"), "HF_ENDPOINT": f"http://127.0.0.1:{port}"} | more


def test_converting_a_hub_id_and_then_loading_it_offline(hub, tmp_path):
    result = run_cli("convert", "org/talker", tmp_path / "out", env=environment(tmp_path, hub))
    assert result.returncode == 0, result.stderr
    assert "100%" in result.stderr
    assert len(open_source(tmp_path / "out")["codec"].headers) == 2
    script = "import omnijax; print(omnijax.load('org/talker').name)"
    for record in (tmp_path / "hf").rglob(".no_exist/*/generation_config.json"):
        record.unlink()
    (tmp_path / "source/talker/generation_config.json.403").touch()
    opening = "from omnijax.families.sources import open_source; open_source('org/talker')"
    assert run_python("-c", opening, env=environment(tmp_path, hub)).returncode == 0
    assert run_python("-c", script, env=environment(tmp_path, hub, HF_HUB_OFFLINE="1")).stdout == "org/talker\n"


def test_a_copy_has_all_its_files_or_is_not_made(hub, source, tmp_path):
    edit_json(source / "config.json", auto_map={"AutoModel": "modeling.Model"})
    (source / "processor_config.json").write_text('{"auto_map": {"AutoProcessor": "processing.Processor"}}')
    files = {"modeling.py": "from .blocks import Block", "blocks.py": "0", "processing.py": "0", "vocab.json": "{}"}
    for name, text in files.items():
        (source / name).write_text(text)
        (source / f"{name}.403").touch()
    script = f"""
import pathlib, re, omnijax
from omnijax.families.sources import open_source
for _ in range({len(files)}):
    try:
        open_source("org/talker", every_file=True)
    except omnijax.CheckpointError as error:
        print(name := re.search(r"answered 403 for (\\S+)", str(error))[1])
        pathlib.Path({str(source)!r}, name + ".403").unlink()
assert open_source("org/talker", every_file=True)["talker"].files.keys() >= {set(files)}"""
    result = run_python("-c", script, env=environment(tmp_path, hub))
    assert (sorted(result.stdout.split()), result.returncode) == (sorted(files), 0), result.stderr


def test_a_model_that_is_of_no_use_is_refused_before_its_weights_are_downloaded(hub, source, tmp_path):
    folder = shutil.copytree(source, source.parent / "first")
    (folder / "config.json").write_text(json.dumps(CONFIGS["delay"] | {"local_num_layers": 4}))
    script = """
import omnijax
from omnijax.families.sources import open_model
from omnijax.training.base import open_base
for call in (lambda: open_base("org/codec"), lambda: open_model("org/first"), lambda: open_model("demo", "org/talker")):
    try:
        call()
    except omnijax.CheckpointError as error:
        print(error)"""
    lines = run_python("-c", script, env=environment(tmp_path, hub)).stdout.splitlines()
    wanted = "a talker is needed", "first MOSS-TTS-Local-Transformer, which is not supported", "a codec is needed"
    assert all(words in line for words, line in zip(wanted, lines, strict=True))
    assert not list((tmp_path / "hf").rglob("*.safetensors"))


def test_a_model_that_the_hub_lacks(hub, tmp_path):
    result = run_cli("convert", "org/typo", tmp_path / "out", env=environment(tmp_path, hub))
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert all(words in line for words in ("org/typo", "no config.json"))


def test_a_codec_that_the_hub_lacks(hub, tmp_path):
    result = run_cli("convert", "demo", tmp_path / "out", env=environment(tmp_path, hub))
    assert all(words in result.stderr for words in ("codec of demo (--codec", "kyutai/mimi"))


def test_an_unreachable_hub_is_one_line(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = run_cli("say", "Hi.", "-m", "local", env=environment(tmp_path, closed.getsockname()[1]))
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert all(words in line for words in ("cannot reach", "MOSS-TTS-Local", "HF_ENDPOINT", "pass its folder"))
