"""Describes what users' programs may rely on. `python -m tests.surface` prints it, to add to data/surface.json."""

import dataclasses
import inspect
import json
import pkgutil
import re

import typer

import omnijax
import omnijax.pallas_kernels
from omnijax.cli import app
from omnijax.serving.app import create_app
from tests.serving.duplex.support import LOUD, pretend_chat, text_of

# Besides what the two packages export: what the docs and examples name, and what the exported calls take or return.
WITH_SIGNATURES = [
    "omnijax.api.chat:ReplyStream",
    "omnijax.api.duplex:DuplexSession",
    "omnijax.duplex.conversation:Unit",
    "omnijax.api:Speech",
    "omnijax.api:Talker",
    "omnijax.api:TextToSpeech",
    "omnijax.chat.model:ChatModel",
    "omnijax.chat.model:ChatPrompts",
    "omnijax.chat.script:ChatEvent",
    "omnijax.chat.script:Usage",
    "omnijax.conversation:Conversation.speak",
    "omnijax.conversation:Conversation.stream",
    "omnijax.convert.families:Family",
    "omnijax.convert.table:NameTable.check",
    "omnijax.convert.table:NameTable.load",
    "omnijax.engine.codec:CodecStream.push",
    "omnijax.evaluation.scoring:words",
    "omnijax.evaluation.whisper:Whisper",
    "omnijax.listening.transcript:Segment",
    "omnijax.models.interfaces:CodecModel",
    "omnijax.models.interfaces:TalkerModel",
    "omnijax.narration:Narration",
    "omnijax.narration:Spoken",
    "omnijax.narration:Tally",
    "omnijax.pallas_kernels.common_mosaic:kernel",
    "omnijax.pallas_kernels.common_mosaic:store",
    "omnijax.pallas_kernels.dispatch:choose",
    "omnijax.serving.app:create_app",
    "omnijax.serving.cluster:application",
    "omnijax.serving.server:serve",
    "omnijax.serving.server:serve_one",
    "omnijax.serving.settings:Launch",
    "omnijax.serving.settings:Settings",
    "omnijax.speech.prompt:Layout",
    "omnijax.text.prompt:LivePromptBuilder",
    "omnijax.text.prompt:PromptBuilder",
    "omnijax.text.subtitles:Segment",
    "omnijax.training.data:Example",
    "omnijax.training.data:batch_of",
    "omnijax.training.loss:entropies",
    "omnijax.verification.talkers:TheirTalker",
]
IMPORTABLE = [
    "omnijax.api:RefAudio",
    "omnijax.cli:main",
    "omnijax.commands.say:say",
    "omnijax.commands.support:require_extra",
    "omnijax.convert.families:FAMILIES",
    "omnijax.convert.nano:nano_table",
    "omnijax.convert.random_models:RANDOM_MODELS",
    "omnijax.cuda.graphs:Graphs",
    "omnijax.engine.executables:path_for",
    "omnijax.engine.scheduler:Scheduler",
    "omnijax.loading:load",
    "omnijax.models.nano:NanoTalker",
    "omnijax.models.transformer:Layer._activate",
    "omnijax.narrator:Narrator",
    "omnijax.pallas_kernels.common_mosaic:Ref",
    "omnijax.serving.jobs:Job",
    "omnijax.serving.server:Server",
    "omnijax.speech:Speech",
    "omnijax.text.families:PROMPT_BUILDERS",
    "omnijax.text.nano:NanoPrompts",
    "omnijax.voices:VoiceStore",
]
_PLAIN = str | int | float | None


def python_names():
    """Returns a line for each name and parameter. A parameter's line holds its position and a plain default."""
    packages = (omnijax, omnijax.pallas_kernels)
    exported = [f"{package.__name__}:{name}" for package in packages for name in package.__all__]
    lines = [name for name in IMPORTABLE if pkgutil.resolve_name(name) is not None]
    lines += [f"option {name}" for name in omnijax.Options.__annotations__]
    for name in exported + WITH_SIGNATURES:
        value = pkgutil.resolve_name(name)
        lines += _signature(name, value)
        if inspect.isclass(value) and not issubclass(value, dict):
            own = [base for base in value.__mro__ if base.__module__.startswith("omnijax")]
            lines += [f"{name} is a {base.__name__}" for base in value.__mro__ if issubclass(base, Exception)]
            members = {member for base in own for member in vars(base) if not member.startswith("_")}
            members |= {field.name for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else set()
            for member in members:
                lines += _signature(f"{name}.{member}", getattr(value, member, None))
    return lines


def _signature(name, value):
    lines = [name]
    if inspect.isfunction(value) or (inspect.isclass(value) and not issubclass(value, dict | Exception)):
        for index, parameter in enumerate(inspect.signature(value).parameters.values()):
            place = index if parameter.kind == parameter.POSITIONAL_OR_KEYWORD else parameter.kind.name
            lines.append(f"{name}({place}: {parameter.name})")
            if isinstance(parameter.default, _PLAIN):
                lines.append(f"{name}({parameter.name}={parameter.default!r})")
    return lines


def flags(command=None, path="omnijax"):
    """Returns a line for each command, flag, default and variable."""
    command, lines = command or typer.main.get_command(app), [path]
    for parameter in command.params:
        lines += [f"{path} {spelling}" for spelling in (*parameter.opts, *parameter.secondary_opts)]
        lines += [f"{path} {parameter.opts[0]}={parameter.default}"] * (parameter.default is not None)
        lines += [f"{path} ${parameter.envvar}"] * bool(parameter.envvar)
    for name, inner in getattr(command, "commands", {}).items():
        lines += flags(inner, f"{path} {name}")
    return lines


def wire(tts):
    """Returns a line for each route, request field, choice of a field, and metric with its labels."""
    from fastapi.testclient import TestClient

    client = TestClient(server := create_app(tts))
    lines = [f"{method} {route.path}" for route in server.routes for method in getattr(route, "methods", ["WS"])]
    for model, schema in client.get("/openapi.json").json()["components"]["schemas"].items():
        for field, details in schema.get("properties", {}).items():
            choices = [value for form in details.get("anyOf", [details]) for value in form.get("enum", ())]
            lines += [f"{model}.{field}", *(f"{model}.{field}={value}" for value in choices)]
    samples = re.findall(r"^(omnijax:\S+?\{.*\})", client.get("/metrics").text, re.MULTILINE)
    return lines + [re.sub(r'model_name="[^"]*"', "model_name", sample) for sample in samples if 'le="' not in sample]


def keys(prefix, value):
    """Returns a line for each path into some JSON."""
    if isinstance(value, list):
        return [line for item in value for line in keys(prefix, item)]
    if not isinstance(value, dict):
        return [prefix]
    return [line for key, item in value.items() for line in keys(f"{prefix}.{key}", item)]


def events(socket, route, last):
    while True:
        if text := socket.receive().get("text"):
            yield from keys(f"{route} {(event := json.loads(text))['type']}", event)
            if event["type"] == last:
                return


def chatting(chat):
    """Returns a line for each option, route, field and header of a model that chats, and of its replies."""
    from fastapi.testclient import TestClient

    lines = wire(chat) + [f"option {field.name}" for field in dataclasses.fields(chat.prompts.defaults)]
    fields = {"messages": [{"role": "user", "content": "Hello."}], "modalities": ["text", "audio"], "unknown": 1}
    fields |= {
        "sampling_params_list": [{"max_tokens": 2}, {"max_tokens": 2}],
        "stream_options": {"include_usage": True},
    }
    with TestClient(create_app(chat)) as client:
        whole, stream = (client.post("/v1/chat/completions", json=fields | {"stream": x}) for x in (False, True))
        lines += [f"header {name}" for name in whole.headers] + keys("whole", whole.json())
        lines += keys("chunk", [json.loads(data) for data in re.findall(r"^data: (\{.*)", stream.text, re.M)])
        with client.websocket_connect("/v1/realtime") as socket:
            item = {"id": "mine", "content": [{"type": "input_text", "text": "Hello."}]}
            socket.send_json({"type": "session.update", "session": {"max_output_tokens": 2}})
            for kind in ("create", "retrieve", "delete", "truncate"):
                socket.send_json({"type": f"conversation.item.{kind}", "item": item, "item_id": "mine"})
            socket.send_json({"type": "response.create"})
            lines += events(socket, "realtime", "response.done")
        return lines + [x for path in ("/v1/audio/voices", "/v1/models") for x in keys(path, client.get(path).json())]


def calling(folder):
    """Returns a line for each route of a model that converses in full duplex, and each field of a call's events."""
    from fastapi.testclient import TestClient

    (chat := pretend_chat(folder)).engine.plan = [None, "Hello."]
    lines = wire(chat) + [f"option {field.name}" for field in dataclasses.fields(chat.conversations.prompts.defaults)]
    with TestClient(create_app(chat)) as client, client.websocket_connect("/v1/duplex") as socket:
        socket.send_json({"type": "session.update", "session": {"extra_body": {"auto_response": True}}})
        socket.send_json({"type": "input_audio_buffer.append", "audio": text_of(2 * LOUD.tobytes())})
        lines += events(socket, "call", "rate_limits.updated")
        for kind in ("input_audio_buffer.commit", "playback.ack", "session.heartbeat", "unknown", "session.close"):
            socket.send_json({"type": kind, "played_ms": 1})
        return [*lines, *events(socket, "call", "session.closed"), *keys("models", client.get("/v1/models").json())]


def replies(tts):
    """Returns a line for each header, field and socket event that a short visit to the server is answered with."""
    from fastapi.testclient import TestClient

    fields, lines = {"input": "Hello.", "seed": 1, "max_new_tokens": 13, "response_format": "wav"}, []
    with TestClient(create_app(tts)) as client:
        whole = client.post("/v1/audio/speech", json=fields | {"subtitles": "srt"})
        lines += [f"header {name}" for name in whole.headers]
        answers = {
            "outcome": client.get(f"/v1/audio/speech/{whole.headers['X-Request-Id']}"),
            "batch": client.post("/v1/audio/speech/batch", json={"items": [fields, {"input": ""}]}),
            "error": client.post("/v1/audio/speech", json={}),
            "upload": client.post("/v1/audio/voices", data={"name": "x"}, files={"audio_sample": whole.content}),
            **{path: client.get(path) for path in ("/v1/audio/voices", "/v1/models", "/v1/audio/models", "/health")},
            "delete": client.delete("/v1/audio/voices/x"),
        }
        lines += [line for name, answer in answers.items() for line in keys(name, answer.json())]
        for data in re.findall(
            "^data: (.*)", client.post("/v1/audio/speech", json=fields | {"stream": True}).text, re.M
        ):
            lines += keys(f"sse {json.loads(data)['type']}", json.loads(data))
        with client.websocket_connect("/v1/audio/speech/stream") as socket:
            socket.send_json({"type": "session.config", "session": {"max_new_tokens": 2}})
            for kind in ("unknown", "input.cancel", "input.text", "input.commit", "input.done"):
                socket.send_json({"type": kind, "text": "Hello."})
            lines += events(socket, "text socket", "session.done")
        with client.websocket_connect("/v1/realtime") as socket:
            socket.send_json({"type": "session.update", "session": {"audio": {"output": {"voice": "default"}}}})
            socket.send_json({"type": "response.create", "response": {"input": [{"content": [{"text": "Hi."}]}]}})
            lines += events(socket, "realtime", "response.done")
    return lines


def describe(tts, chat, folder):
    """Returns the whole surface, by kind."""
    kinds = {"python": python_names(), "flags": flags(), "wire": wire(tts), "replies": replies(tts)}
    kinds["chat"], kinds["duplex"] = chatting(chat), calling(folder)
    return {kind: sorted(set(lines)) for kind, lines in kinds.items()}


if __name__ == "__main__":
    import tempfile
    from pathlib import Path

    from tests.checkpoints import write_tiny
    from tests.qwen_omni import write_checkpoint

    with tempfile.TemporaryDirectory() as folder:
        model = omnijax.load(write_tiny(Path(folder)), voices_dir=f"{folder}/voices")
        chat = omnijax.load_chat(write_checkpoint(Path(folder, "omni")))
        print(json.dumps(describe(model, chat, Path(folder)), indent=0))
