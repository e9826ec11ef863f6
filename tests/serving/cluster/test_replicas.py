"""Two CPU replicas behind Ray Serve, on loopback, with Ray's reporting off. The tests share them, in order.

With RAY_SERVE_ENABLE_HA_PROXY=1 they join a cluster with HAProxy, in a network namespace as in benchmarks/proxy.py.
"""

import concurrent.futures
import contextlib
import importlib
import inspect
import ipaddress
import json
import os
import re
import signal
from pathlib import Path
from unittest import mock

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from websockets.exceptions import ConnectionClosed

from benchmarks.proxy import haproxy_cluster
from omnijax.bench.server import running_server
from omnijax.cli.serve import serve
from omnijax.logs import LogSettings
from omnijax.serving.cluster import application, deployment
from omnijax.serving.cluster.loopback import HAPROXY_VARIABLE
from omnijax.serving.settings import Launch
from tests.helpers import ROOT, eventually, run_cli
from tests.serving.support import (
    CLIP,
    CLIP_URL,
    FRAME_BYTES,
    OTHER_CLIP,
    audio_of,
    body,
    data_url,
    error_of,
    speak,
    talking,
    upload,
)

HAPROXY = os.environ.get(HAPROXY_VARIABLE) == "1"
KEYS = '[app]\nkey = "sk-app"\n'
BEARER = {"Authorization": "Bearer sk-app"}
LONG = body(
    input="This is one of many sentences, each with a prompt of its own. " * 999,
    max_new_tokens=None,
    response_format="opus",
)


@pytest.fixture(scope="module")
def ray():
    return (importlib.import_module if os.environ.get("CI") else pytest.importorskip)("ray")


@pytest.fixture(scope="module")
def keys_file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("keys") / "keys.toml").write_text(KEYS)
    return path


@pytest.fixture(scope="module")
def server(ray, tiny, keys_file, tmp_path_factory):
    flags = ["-m", str(tiny), "--replicas", "2", "--max-streams", "4", "--dtype", "float32", "--encoders", "1"]
    flags += ["--voices-dir", str(tmp_path_factory.mktemp("shared")), "--api-keys-file", str(keys_file)]
    flags += ["--log-format", "json", "--drain-timeout", "15"]
    with (
        haproxy_cluster(2) if HAPROXY else contextlib.nullcontext([]) as joining,
        running_server(*flags, *joining, env={"JAX_PLATFORMS": "cpu"}) as server,
    ):
        yield server


@pytest.fixture
def client(server):
    with httpx.Client(base_url=f"http://127.0.0.1:{server.port}", headers=BEARER, timeout=120) as client:
        eventually(lambda: client.get("/health").json() == {"status": "healthy", "replicas": 2, "wanted": 2})
        yield client


def process_tree(server):
    import psutil  # Ray brings it.

    root = psutil.Process(os.getpid() if HAPROXY else server.pid)
    return [root, *root.children(recursive=True)]


def logged(server):
    return [json.loads(line) for line in list(server.log) if line.startswith("{")]


def by_replica(client, name):
    totals = {}
    for family in text_string_to_metric_families(client.get("/metrics").text):
        for sample in family.samples:
            if sample.name == f"omnijax:{name}":
                totals[sample.labels["replica"]] = totals.get(sample.labels["replica"], 0) + sample.value
    return totals


@pytest.mark.skipif(HAPROXY, reason="a cluster with HAProxy listens on every interface")
def test_a_local_ray_listens_on_loopback_only(client, server):
    import psutil

    listening = set()
    for process in process_tree(server):
        with contextlib.suppress(psutil.NoSuchProcess):
            listening |= {(process.name(), *each.laddr) for each in process.net_connections() if not each.raddr}
    assert server.port in {port for *_, port in listening} and "raylet" in {name for name, *_ in listening}
    assert [each for each in listening if not ipaddress.ip_address(each[1].removeprefix("::ffff:")).is_loopback] == []


def test_a_local_ray_is_not_started_with_haproxy(ray, monkeypatch):
    monkeypatch.setenv(HAPROXY_VARIABLE, "1")
    result = run_cli("serve", "-m", "/no/such/model", "--port", 0, "--replicas", 1)
    assert result.returncode == 1 and "must stay on loopback" in result.stderr


@pytest.mark.parametrize("joined", [None, "127.0.0.1:1"])
def test_sigterm_while_replicas_start_leaves_no_application_in_a_joined_cluster(ray, tiny, joined, monkeypatch):
    """Ray itself is pretended, since it takes many seconds to start."""
    serve_api, removed = mock.MagicMock(), mock.Mock()
    serve_api.run.side_effect = lambda *_, **__: signal.raise_signal(signal.SIGTERM)
    monkeypatch.setattr(ray, "serve", serve_api, raising=False)
    monkeypatch.delenv(HAPROXY_VARIABLE, raising=False)
    pretended = {"connected": lambda *_: contextlib.nullcontext(mock.MagicMock()), "_deployments": mock.Mock()}
    with mock.patch.multiple(deployment, _remove=removed, **pretended), contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.signal(number, lambda *_: pytest.fail("it was not handled")))
        deployment.serve_replicas(Launch(str(tiny)), 1, "127.0.0.1", 0, joined)
    assert serve_api.run.called and removed.called == bool(joined)


def test_keys_logs_and_encoders_reach_the_replicas(client, server, keys_file):
    def statuses(key):
        return {client.get("/v1/models", headers={"Authorization": f"Bearer {key}"}).status_code for _ in range(8)}

    assert statuses("sk-new") == {401}
    keys_file.write_text(KEYS + '[new]\nkey = "sk-new"\n')
    assert statuses("sk-new") == {200}
    reply = client.post("/v1/audio/speech", json=body(response_format="mp3"), headers={"X-Request-Id": "mine"})
    assert reply.is_success and reply.headers.get_list("X-Request-Id") == ["mine"]
    eventually(lambda: any(line["message"].startswith("mine") and line["key_name"] == "app" for line in logged(server)))
    replicas = {line["process"] for line in logged(server) if line["message"].startswith("Replica ")}
    children = [process.cmdline()[-1] for process in process_tree(server) if process.ppid() in replicas]
    assert children == ["omnijax.serving.encoding.process"] * 2
    eventually(lambda: sum(by_replica(client, "requests_success_total").values()) == 1)


def test_a_voice_is_seen_by_all_and_metrics_cover_all(client):
    before = by_replica(client, "requests_success_total")
    for clip in (CLIP, OTHER_CLIP):
        upload(client, "me", clip)
        assert {speak(client, voice="me").content for _ in range(12)} == {
            speak(client, ref_audio=data_url(clip)).content
        }
    client.delete("/v1/audio/voices/me")
    assert {error_of(speak(client, voice="me")) for _ in range(12)} == {(400, "voice")}
    eventually(lambda: sum(by_replica(client, "requests_success_total").values()) == sum(before.values()) + 26)
    assert [count > before[name] for name, count in by_replica(client, "requests_success_total").items()] == [
        True,
        True,
    ]


def test_streams_sockets_and_cancelling_pass_through(client):
    reply = speak(client, response_format="pcm", ref_audio=CLIP_URL)
    assert len(reply.content) == 10 * FRAME_BYTES
    assert {
        client.get(f"/v1/audio/speech/{reply.headers['X-Request-Id']}").json()["finish_reason"] for _ in range(6)
    } == {"length"}
    with client.stream("POST", "/v1/audio/speech", json=LONG) as reply:
        chunks = reply.iter_raw()
        assert next(chunks)
    eventually(lambda: sum(by_replica(client, "speech_stream_aborted_total").values()) == 1)
    with talking(client, config={"stream_audio": True}, additional_headers=BEARER) as talk:
        talk.send("input.text", text=LONG["input"])
        talk.until("audio.done")
        talk.send("input.cancel")
        talk.until("input.cancelled")
        assert len(audio_of(talk.say("Hello."))) == 5 * FRAME_BYTES
    eventually(lambda: not any(by_replica(client, "num_requests_running").values()))


def test_a_killed_replicas_streams_fail_the_others_finish_and_it_comes_back(client, server):
    def processes():
        return dict(re.findall(r"Replica (\w+) is ready, as process (\d+)", "".join(server.log)))

    def outcome(reply):
        try:
            return len(reply.read()) // FRAME_BYTES
        except httpx.RemoteProtocolError:
            return "cut"

    fields, replies = LONG | {"max_new_tokens": 4000, "response_format": "pcm"}, []
    with contextlib.ExitStack() as stack, concurrent.futures.ThreadPoolExecutor(4) as pool:
        for _ in range(4):
            replies.append(
                pool.submit(outcome, stack.enter_context(client.stream("POST", "/v1/audio/speech", json=fields)))
            )
        eventually(lambda: min(by_replica(client, "num_requests_running").values()) > 0)
        victim = next(iter(processes().values()))
        os.kill(int(victim), signal.SIGKILL)
        assert {future.result() for future in replies} == {"cut", 4000}
    eventually(lambda: speak(client).is_success)
    eventually(lambda: len(processes()) == 3)
    eventually(lambda: set(by_replica(client, "num_requests_running")) == set(list(processes())[1:]))
    assert client.get("/health").json()["replicas"] == 2


def test_stopping_lets_streams_end_refuses_new_ones_and_cuts_off_the_rest(client, server):
    short = LONG | {"max_new_tokens": 300, "response_format": "pcm"}
    with (
        talking(client, "/v1/realtime", additional_headers=BEARER) as idle,
        client.stream("POST", "/v1/audio/speech", json=LONG) as endless,
        client.stream("POST", "/v1/audio/speech", json=short) as reply,
    ):
        assert idle.next()["type"] == "session.created"
        os.kill(server.pid, signal.SIGTERM)
        assert len(reply.read()) == 300 * FRAME_BYTES
        with pytest.raises(ConnectionClosed, match="1012"):
            idle.next()
        eventually(lambda: client.get("/health").status_code == 503)
        eventually(lambda: speak(client).status_code == 503)
        with pytest.raises(httpx.RemoteProtocolError):
            endless.read()
    ended = os.waitid(os.P_PID, server.pid, os.WEXITED | os.WNOWAIT)
    assert (ended.si_code, ended.si_status) == (os.CLD_EXITED, 0)
    assert any(line["message"].startswith("Cutting off") for line in logged(server))


@pytest.mark.parametrize(
    ("asked", "cards", "replicas", "expected"),
    [(None, 0, 2, 0), (None, 1, 8, 24), (None, 4, 8, 7), (None, 4, 2, 15), (3, 4, 4, 3), (0, 4, 4, 0)],
)
def test_the_replicas_of_a_node_share_its_cores_for_encoding(ray, monkeypatch, asked, cards, replicas, expected):
    from omnijax.serving.cluster.replica import with_share_of_encoders

    monkeypatch.setattr("omnijax.serving.encoding.runners.usable_cores", lambda: 32)
    assert with_share_of_encoders(Launch(encoders=asked), cards, replicas).encoders == expected


def test_a_config_takes_the_flags_of_serve(keys_file, monkeypatch):
    def launch_of(**arguments):
        return application(arguments)

    monkeypatch.setattr("omnijax.serving.cluster.deployment._deployments", lambda launch, *_: launch)
    flags = inspect.signature(serve).parameters
    elsewhere = {"host", "port", "api_key", "listen_early", "ray_address", "workers", "gpus"}
    defaults = {name: flag.default for name, flag in flags.items() if name not in elsewhere}
    defaults |= {"replicas": 1} | {name: [] for name in flags if name.startswith(("allow_", "served_"))}
    assert launch_of(**defaults).max_queue == 1024
    launch = launch_of(api_keys_file=str(keys_file), drain_timeout=7, log_level="error", log_format="json", encoders=3)
    assert (launch.settings.api_keys_file, launch.settings.drain_s) == (keys_file, 7)
    assert (launch.log, launch.encoders) == (LogSettings("error", "json"), 3)
    monkeypatch.setenv("OMNIJAX_API_KEYS_FILE", str(keys_file))
    assert launch_of().settings.api_keys_file == keys_file
    monkeypatch.setenv("OMNIJAX_API_KEYS_FILE", "")
    with pytest.raises(ValueError, match="api_keys_file"):
        launch_of()


def test_the_example_config_builds(ray):
    import yaml
    from ray.serve.schema import ServeDeploySchema

    (config,) = ServeDeploySchema(**yaml.safe_load(Path(ROOT, "examples/cluster/serve.yaml").read_text())).applications
    module, name = config.import_path.split(":")
    build = getattr(importlib.import_module(module), name)
    assert isinstance(build(config.args), ray.serve.Application)
    with pytest.raises(ValueError, match="max_stream"):
        build({"max_stream": 1})
