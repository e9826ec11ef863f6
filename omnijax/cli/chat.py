"""Defines `omnijax chat`, which answers one message, or holds a conversation in a terminal."""

import contextlib
import itertools
import logging
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from omnijax.cli.flags import Dtype, VoicesDir
from omnijax.cli.support import check_paths, unwind_on_signals, wait_until_idle
from omnijax.errors import ContextError, InputError

if TYPE_CHECKING:
    from omnijax.api.chat import Chat

logger = logging.getLogger(__name__)

Parts = list[dict[str, Any]]

_KINDS = ("audio", "image", "video")
_HELP = "Type a message. /audio FILE, /image FILE and /video FILE attach to the next, /reset forgets, and Ctrl-D ends"
_MAX_TEXT_MIB = 4
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A reply must not steer the terminal.


def chat(
    text: Annotated[str | None, typer.Argument(help="The message. Without one, it reads standard input.")] = None,
    *,
    model: Annotated[
        str,
        typer.Option("--model", "-m", help="A hub id, a folder, or an alias: qwen-omni-3b, qwen-omni-7b, minicpm-o."),
    ],
    audio: Annotated[
        list[Path] | None, typer.Option(help="A clip to send before the text. It may be repeated.")
    ] = None,
    image: Annotated[list[Path] | None, typer.Option(help="The same for an image.")] = None,
    video: Annotated[list[Path] | None, typer.Option(help="The same for a video.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="An audio file for the spoken reply. Later ones are numbered.")
    ] = None,
    play: Annotated[bool, typer.Option("--play", help="Plays the spoken reply as it is made.")] = False,
    voice: Annotated[
        str | None, typer.Option(help="One of the model's, such as Chelsie; for MiniCPM-o a stored voice.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="In place of the system message that speech needs.")] = None,
    use_audio_in_video: Annotated[bool, typer.Option("--use-audio-in-video", help="Listens to videos too.")] = False,
    greedy: Annotated[bool, typer.Option("--greedy", help="Takes the likeliest token and code everywhere.")] = False,
    seed: Annotated[int | None, typer.Option(help="Makes the reply repeatable.")] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="Cuts the text off. By default the model's limit.")
    ] = None,
    temperature: Annotated[float | None, typer.Option(help="Of the text; 0 is greedy. By default the model's.")] = None,
    voices_dir: VoicesDir = None,
    dtype: Dtype = None,
    quantize: Annotated[str | None, typer.Option(help="int8: 8-bit weights, which need less memory.")] = None,
) -> None:
    """Ask a model about text, sound, images and video. It answers in text, and with -o or --play in speech."""
    from omnijax.audio.formats import file_format_of
    from omnijax.audio.playing import player_command
    from omnijax.chat.options import ChatOptions

    # What can be checked without the model is checked before the wait for it.
    options: dict[str, Any] = {"speak": bool(output or play), "speech_system": True}
    options |= {"voice": voice, "greedy": greedy, "seed": seed}
    options |= {"max_tokens": max_tokens, "temperature": temperature, "use_audio_in_video": use_audio_in_video}
    ChatOptions().updated(options)
    if voice and not options["speak"]:
        raise InputError("--voice is for a spoken reply, so it needs -o FILE or --play")
    if output:
        file_format_of(output)
    media = [(kind, path) for kind, paths in zip(_KINDS, (audio, image, video), strict=True) for path in paths or ()]
    for kind, path in media:
        check_paths([output], {kind: path})
    check_paths([output], {})
    player, parts = player_command() if play else None, [{"type": kind, kind: path} for kind, path in media]
    is_live = text is None and not parts and sys.stdin is not None and sys.stdin.isatty()
    parts += [] if is_live else _text_parts(text, may_be_empty=bool(parts))

    from omnijax.api.chat_loading import load_chat
    from omnijax.voices.store import VoiceStore

    talk = _Conversation(load_chat(model, dtype, quantize, max_streams=1), system, options, player)
    talk.chat.store = VoiceStore(voices_dir)
    talk.chat.turns.options(options)
    logger.info(_HELP if is_live else "Answering. The first run compiles, and later ones are quicker")
    unwind_on_signals()
    try:
        if is_live:
            _converse(talk, output)
        else:
            talk.answer(parts, output)
    except InputError as error:
        raise _naming_its_file(error, [path for _, path in media]) from None
    finally:
        wait_until_idle(talk.chat.engine)


class _Conversation:
    """Keeps the turns so far, and drops the oldest when they no longer fit."""

    def __init__(self, chat: "Chat", system: str | None, options: dict[str, Any], player: list[str] | None) -> None:
        self.chat, self._options, self._player = chat, options, player
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self.turns: list[dict[str, Any]] = []

    def answer(self, parts: Parts, output: Path | None) -> None:
        """Prints the reply to the user's next message, and plays and saves its speech."""
        asked = {"role": "user", "content": parts}
        while True:
            try:
                text = self._reply([*self._opening, *self.turns, asked], output)
                break
            except ContextError:
                if not self.turns:
                    raise
                del self.turns[:2]
        self.turns += [asked, {"role": "assistant", "content": text}]

    def _reply(self, messages: list[dict[str, Any]], output: Path | None) -> str:
        from omnijax.audio.formats import Layout
        from omnijax.cli.say_outputs import to_player

        with contextlib.ExitStack() as stack:
            if output and not self._player:
                _show((reply := self.chat.reply(messages, **self._options)).text)
            else:
                stream = stack.enter_context(contextlib.closing(self.chat.stream(messages, **self._options)))
                layout = Layout(self.chat.sample_rate, 1)
                hear = stack.enter_context(to_player(self._player, layout, 1)) if self._player else None
                for event in stream:
                    _show(event.text)
                    if hear and event.audio.size:
                        hear(event.audio.T)
                assert stream.reply
                reply = stream.reply
            print(flush=True)
            if reply.finish_reason == "length":
                logger.warning("The reply was cut off")
            if output:
                reply.save(output)
                logger.info("Wrote %s: %.1f s, seed %d", output, reply.audio.shape[1] / reply.sample_rate, reply.seed)
        return reply.text


def _naming_its_file(error: InputError, files: list[Path]) -> InputError:
    """Returns the error with the name of a file in place of its part of the message. The files come first."""
    part = re.fullmatch(r"messages\[\d+]\.content\[(\d+)]", error.param or "")
    if not part or int(part[1]) >= len(files):
        return error
    return InputError(str(error).replace(part[0], str(files[int(part[1])])))


def _converse(talk: _Conversation, output: Path | None) -> None:
    """Answers each line that is typed. A message that cannot be used is reported, and the conversation goes on."""
    outputs, parts = _numbered(output), Parts()
    for line in _typed_lines():
        command, _, rest = line.strip().partition(" ")
        try:
            if command == "/reset":
                talk.turns, parts = [], []
            elif (kind := command.removeprefix("/")) != command and kind in _KINDS:
                if not (path := Path(rest.strip().strip("'\"")).expanduser()).is_file():
                    raise InputError(f"there is no file {str(path)!r}")
                parts.append({"type": kind, kind: path.read_bytes()})
            elif parts or line.strip():
                asked, parts = [*parts, {"type": "text", "text": line}], []
                talk.answer(asked, next(outputs))
        except (InputError, OSError) as error:
            logger.error("%s", error)


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(EOFError):
        while True:
            print("> ", end="", file=sys.stderr, flush=True)
            yield input()


def _numbered(path: Path | None) -> Iterator[Path | None]:
    """Yields a.wav, a-2.wav, a-3.wav and so on, or None for ever."""
    yield path
    for number in itertools.count(2):
        yield path and path.with_stem(f"{path.stem}-{number}")


def _text_parts(text: str | None, *, may_be_empty: bool) -> Parts:
    from omnijax.text.files import decode_text, read_bytes

    if text is None and sys.stdin is not None and not sys.stdin.isatty():
        text = decode_text(read_bytes(sys.stdin.buffer, "standard input", _MAX_TEXT_MIB), "standard input").strip()
    if not (may_be_empty or (text and text.strip())):
        raise InputError('there is no message; try: omnijax chat -m qwen-omni-7b "Hello."')
    return [{"type": "text", "text": text}] if text else []


def _show(text: str) -> None:
    print(_CONTROLS.sub("", text), end="", flush=True)
