"""MiniCPM-o in turns, from its files to its replies."""

import base64
import concurrent.futures
import shutil
import time

import jax
import numpy as np
import pytest

import omnijax
from benchmarks.chat_compiling import abstract_pipeline, abstract_state
from omnijax.api.chat import Chat
from omnijax.backend.program import Program
from omnijax.chat.model import THINKER, VOCODER
from omnijax.convert.config_file import ConfigFile
from omnijax.convert.export import export
from omnijax.convert.table import parameters_of
from omnijax.engine.batches import batch_of
from omnijax.engine.client import run_to_end
from omnijax.engine.pool import EnginePool
from omnijax.engine.request import Request
from omnijax.engine.steps import step_of
from omnijax.families.conversion import convert
from omnijax.families.minicpm_o.sizes import CONTROL_IDS, MINICPM_O
from omnijax.families.minicpm_o.tokens import SPELLINGS
from omnijax.families.minicpm_o.turn_stages import code_scores
from omnijax.families.minicpm_o.weights import minicpm_config, minicpm_table
from omnijax.families.random_models import random_chat
from omnijax.families.random_weights import write_random_checkpoint
from omnijax.families.sources import open_part
from omnijax.models.sampling import Sampling
from omnijax.pallas_kernels import use_implementation
from omnijax.voices.store import Voice, VoiceStore
from tests.checkpoints import DATA, SHARED, published_tensors
from tests.helpers import eventually, is_idle, wav_bytes
from tests.minicpm_o import (
    CASES,
    CLOSE,
    CONFIG,
    EXPECTED,
    chat_messages,
    load_model,
    one_shape,
    shared_chat,
    sound,
    write_checkpoint,
)
from tests.pallas_kernels.test_programs import needs_kernels
from tests.serving.support import remote, serving

GOLDEN, CASE = {"greedy": True, "max_slices": 4}, CASES["chat"]
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the publishers' files are not here")


@pytest.fixture(scope="module")
def chat():
    return shared_chat()


def streamed(chat, messages, **options):
    events = list(stream := chat.stream(messages, **options))
    assert "".join(event.text for event in events) == stream.reply.text
    assert stream.reply.audio.shape == (1, 960 * len(stream.reply.codes))
    return stream.reply


def assert_golden(reply):
    assert (reply.text, reply.token_ids.tolist(), reply.finish_reason) == (CASE["text"], CASE["tokens"], "stop")
    assert reply.codes.tolist() == EXPECTED["chat.codes"].tolist()


def inputs_of(chat, messages, **options):
    return chat.turns.turn(messages, chat.turns.options(options), streamed=False).request.inputs


def spelt(chat, content, **options):
    """The prompt for a user's message, with a dot for each vector."""
    ids = inputs_of(chat, [{"role": "user", "content": content}], speak=False, **options)[THINKER].rows[:, 0]
    names = {getattr(chat.prompts.tokens, name): spelling for name, spelling in SPELLINGS.items()}
    text = "".join(names.get(token) or chat.prompts.tokenizer.bytes_of(token).decode() for token in ids.tolist())
    return text.replace("<unk>", ".").removeprefix("<|im_start|>user\n").partition("<|im_end|>\n<|im_start|>a")[0]


def test_the_prompt_and_the_talkers_input_are_the_golden_ones(chat):
    given = inputs_of(chat, chat_messages(), **GOLDEN)[THINKER]
    np.testing.assert_array_equal(given.rows[:, 0], EXPECTED["chat.prompt"])
    frames = run_to_end(chat.engine, Request(inputs={THINKER: given}))[1].results[THINKER].frames
    talkers = chat.prompts.talker_input(frames, len(frames), chat.turns.options({}))
    ends = chat.model.talker.text(talkers.rows[-2:, 0] - 1)
    np.testing.assert_allclose(np.vstack([talkers.vectors, ends]), EXPECTED["chat.condition"], **CLOSE)


def test_a_code_is_drawn_from_the_golden_distribution_and_the_first_is_not_filtered():
    settings = [[0.8] * 3, [25, 25, 1], [0.85] * 3, [1.05] * 3, *[[0] * 3] * 3, [30, 0, 30]]
    scores = np.stack([EXPECTED["chat.scores30"]] * 3)
    scores[2, -1] = 99  # Only the end passes the filters, and it comes too early.
    drawn_from = jax.jit(code_scores)(scores, EXPECTED["chat.codes"][None, 14:30], Sampling(*map(np.array, settings)))
    probabilities = np.asarray(jax.nn.softmax(drawn_from))
    np.testing.assert_allclose(probabilities[0], EXPECTED["chat.probs30"], **CLOSE)
    assert np.count_nonzero(probabilities[0]) == np.count_nonzero(EXPECTED["chat.probs30"])
    assert np.count_nonzero(probabilities[1]) == 6561
    assert probabilities[2].argmax() == probabilities[0].argmax()


def test_a_reply_is_the_golden_one(chat):
    assert_golden(reply := chat.reply(chat_messages(), **GOLDEN))
    assert (reply.audio.shape, reply.sample_rate) == ((1, 960 * 50), 24000)
    assert np.abs(reply.audio).max() > 0.01


def test_staggered_streams_among_others_are_the_golden_one(chat):
    alone = streamed(chat, chat_messages(), seed=1, **GOLDEN)
    for cache in chat.engine.loops[0].scheduler.prefixes.values():
        cache.clear()

    def run(number):
        time.sleep(0.02 * number)
        if number % 2:
            return streamed(chat, chat_messages(), seed=1, **GOLDEN)
        return streamed(chat, "Hello there. " * (1 + number), seed=number, max_tokens=20, min_tokens=20, max_codes=26)

    with concurrent.futures.ThreadPoolExecutor(5) as pool:
        replies = list(pool.map(run, range(5)))
    for reply in (alone, *replies[1::2]):
        assert_golden(reply)
        np.testing.assert_allclose(reply.audio, alone.audio, atol=1e-3)
    assert {(len(each.token_ids), len(each.codes), each.finish_reason) for each in replies[::2]} == {(20, 26, "length")}


def test_a_stop_and_a_cap_speak_just_the_text_that_they_leave(chat):
    capped, stopped, by_id, empty = (
        streamed(chat, chat_messages(), max_codes=10, **GOLDEN, **limit)
        for limit in ({"max_tokens": 3}, {"stop": "Hp"}, {"stop_token_ids": [39]}, {"stop": "ga"})
    )
    assert capped.text == stopped.text == by_id.text == "gam there"
    assert capped.token_ids.tolist() == CASE["tokens"][:3]
    assert (
        capped.codes.tolist() == stopped.codes.tolist() == by_id.codes.tolist() != EXPECTED["chat.codes"][:10].tolist()
    )
    assert (empty.text, len(empty.codes), empty.finish_reason) == ("", 0, "stop")


def test_an_end_that_is_the_last_token_allowed_is_no_cut(chat):
    reasons = [chat.reply(chat_messages(), speak=False, max_tokens=n, **GOLDEN).finish_reason for n in (8, 9)]
    assert reasons == ["length", "stop"]


def test_a_stream_that_is_dropped_while_it_speaks_counts_as_load_until_then(chat, monkeypatch):
    monkeypatch.setattr(chat.engine.loops[1].scheduler.waiting, "choose", lambda now: None)
    stream = chat.stream(chat_messages(), **GOLDEN)
    next(stream)
    eventually(lambda: chat.engine.loops[1].load().requests == 1)
    assert chat.engine.load().requests == 1
    del stream
    eventually(lambda: is_idle(chat.engine))


def test_the_voice_is_the_stored_one_or_the_first_clip_or_the_sample(chat, tmp_path, monkeypatch):
    monkeypatch.setattr(chat, "store", VoiceStore(tmp_path))
    chat.store.add(Voice(name="Ann"), wav_bytes(sound("mic")[None, :32000], 16000))
    asked = [{"role": "user", "content": [{"type": "audio", "audio": (sound("mic")[:24000], 16000)}]}]

    def voice(messages, **options):
        """The vocoder's codes of the voice, and how many vectors the thinker hears."""
        inputs = inputs_of(chat, messages, **options)
        return inputs[VOCODER].opening.voice.codes, np.count_nonzero(inputs[THINKER].rows[:, 1])

    for (codes, heard), expected in (
        (voice("Hi."), (59, 0)),
        (voice(asked), (38, 15)),
        (voice(asked, speech_system=True, voice="alloy"), (59, 23 + 15)),
        (voice([{"role": "system", "content": "Be brief."}, *asked], speech_system=True), (59, 23 + 15)),
        (voice(asked, voice=" ann"), (50, 20 + 15)),
        (voice([{**asked[0], "role": "system"}, *asked], speech_system=True), (38, 15 + 15)),
    ):
        assert (len(codes), heard) == expected
    np.testing.assert_array_equal(voice("Hi.")[0], EXPECTED["voice.codes"])
    assert (
        inputs_of(chat, "A", voice="ann")[VOCODER].opening.voice
        is inputs_of(chat, "B", voice="ANN")[VOCODER].opening.voice
    )
    with pytest.raises(omnijax.InputError, match=r"no voice 'Bob'.*stored"):
        chat.reply("Hi.", voice="Bob")
    monkeypatch.setattr(chat.prompts.cloning, "sample", None)
    with pytest.raises(omnijax.InputError, match="without its sample voice"):
        chat.reply("Hi.")


def test_media_are_laid_out_with_the_authors_markers_and_text_stays_text(chat):
    image, piece = {"type": "image", "image": EXPECTED["input.image"]}, "<image>....</image>"
    video = {"type": "video", "video": np.stack([EXPECTED["input.frame"]] * 2)}
    assert spelt(chat, [image, "A", image], max_pixels=56 * 56) == (
        f"<image_id>0</image_id>{piece}\nA\n<image_id>1</image_id>{piece}"
    )
    assert spelt(chat, [video]) == f"{piece}\n{piece}"
    heard = f"{piece}<|audio_start|>.....<|audio_end|>"
    assert spelt(chat, [video | {"sound": (sound("mic")[:16000], 16000)}]) == 2 * heard
    ids = inputs_of(chat, "<|tts_bos|><unk><|im_end|>", speak=False)[THINKER].rows[:, 0].tolist()
    tokens = chat.prompts.tokens
    assert [ids.count(token) for token in (tokens.tts_bos, tokens.vector, tokens.message_end)] == [0, 0, 1]


def test_the_clips_of_a_message_are_encoded_as_one(chat):
    def vectors(*clips):
        content = [{"type": "audio", "audio": (clip, 16000)} for clip in clips]
        return inputs_of(chat, [{"role": "user", "content": content}], speak=False)[THINKER].vectors

    mic = sound("mic")
    np.testing.assert_array_equal(vectors(mic[:8000], mic[8000:24000]), vectors(mic[:24000]))
    assert len(vectors(*[mic[:1281]] * 6)) == 6
    with pytest.raises(omnijax.InputError, match=r"content\[0\]: the audio must last more than 80 ms"):
        vectors(mic[:1280])


def test_a_worker_serves_the_reply_that_python_streams(chat):
    options = {"seed": 5, "max_tokens": 6, "min_tokens": 6}
    expected = streamed(chat, "Hello there.", speech_system=True, max_codes=30, **options)
    body = {"messages": [{"role": "user", "content": "Hello there."}], "modalities": ["text", "audio"], **options}
    with (
        remote(chat.engine) as engine,
        serving(Chat(chat.name, chat.model, chat.prompts, EnginePool([engine]))) as client,
    ):
        body |= {"sampling_params_list": [{}, {"max_tokens": 30}], "audio": {"format": "pcm16"}}
        message = client.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]
        refusal = client.post("/v1/chat/completions", json=body | {"mm_processor_kwargs": {"max_slice_nums": 0}})
    assert message["content"] == expected.text
    samples = np.frombuffer(base64.b64decode(message["audio"]["data"]), "<i2") / 32768
    np.testing.assert_allclose(samples, expected.audio[0], atol=1e-3)
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "mm_processor_kwargs.max_slice_nums")


def test_a_converted_model_has_the_same_weights_and_exports_the_same_files(chat, tmp_path):
    convert(source := write_checkpoint(tmp_path / "source"), tmp_path / "converted")
    expected = parameters_of(chat.model)
    loaded = parameters_of(load_model(tmp_path / "converted")[1])
    assert loaded.keys() == expected.keys()
    for path, parameter in loaded.items():
        np.testing.assert_array_equal(parameter.get_value(), expected[path].get_value())
    export(open_part(tmp_path / "converted", "chat", every_file=True), tmp_path / "exported")
    for path in filter(lambda path: path.is_file(), source.rglob("*")):
        assert path.read_bytes() == (tmp_path / "exported" / path.relative_to(source)).read_bytes()
    (source / "assets/token2wav/hift.pt").unlink()
    with pytest.raises(omnijax.CheckpointError, match=r"has no assets/token2wav/hift\.pt"):
        convert(source, tmp_path / "again")


def test_a_converted_model_that_chats_still_opens(tmp_path):
    """The sample was written by the first release that converted MiniCPM-o, and must never be made again."""
    shutil.unpack_archive(DATA / "store-v2-chat.tar.xz", tmp_path, filter="data")
    with one_shape():
        stored = omnijax.load_chat(tmp_path / "store-v2-chat", "float32", max_streams=1)
    assert stored.reply("a b c", greedy=True, max_tokens=6).token_ids.tolist() == [38, 38, 38, 19, 38, 45]


def test_a_fine_tune_with_no_talker_writes_in_int8(tmp_path):
    files = open_part(write_checkpoint(tmp_path / "source"), "chat")
    fixed = {name: files.read(name) for name in files.tensors}
    write_random_checkpoint(tmp_path / "writer", CONFIG | {"init_tts": False}, fixed=fixed)
    (tmp_path / "writer/tokenizer.json").write_bytes(files.tokenizer_file().read_bytes())
    with one_shape():
        writer = omnijax.load_chat(tmp_path / "writer", "float32", "int8", max_streams=1)
    assert writer.model.thinker.text_head.get_value().values.dtype == np.int8
    assert writer.reply(chat_messages(), **GOLDEN).text == CASE["text"]
    with pytest.raises(omnijax.InputError, match="no talker"):
        writer.reply("Hello.", speak=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2.6}, "version = 2.6 is not supported"),
        ({"audio_pool_step": 7}, "audio_pool_step = 7 must divide"),
        ({"tts_config": CONFIG["tts_config"] | {"num_vq": 4}}, "num_vq = 4 is not supported"),
    ],
)
def test_another_kind_of_minicpm_is_refused_by_its_config(change, message):
    with pytest.raises(omnijax.CheckpointError, match=message):
        minicpm_config(ConfigFile(CONFIG | change, "config.json"))


def test_random_weights_have_the_published_ids_and_a_voice(tmp_path):
    files, table = random_chat("minicpm-o", tmp_path)
    prompts = table.abstract("bfloat16").prompts(files, 4096)
    assert {spelling: getattr(prompts.tokens, name) for name, spelling in SPELLINGS.items()} == CONTROL_IDS
    assert prompts.cloning.sample
    assert prompts.reader.slicing.most_patches(4) == 1088


@needs_shared
def test_every_published_tensor_is_accounted_for_and_random_weights_have_those_sizes():
    folder = SHARED / "published" / "MiniCPM-o-4_5"
    config, shapes = ConfigFile.read(folder / "config.json"), published_tensors(folder)
    assert minicpm_config(config) == minicpm_config(ConfigFile(MINICPM_O, "random"))
    table = minicpm_table(config, shapes)
    assert {**table.required, **table.unused} == {name: tuple(shape) for name, shape in shapes.items()}
    assert len(table.unused) == 5


@needs_shared
def test_the_goldens_own_files_give_the_same_model(chat):
    files = open_part(SHARED / "golden/minicpm-o/checkpoint", "chat")
    prompts = chat.model.prompts(files, 4096)
    assert minicpm_config(files.config) == chat.model.config
    assert (prompts.tokens, prompts.reader.slicing) == (chat.prompts.tokens, chat.prompts.reader.slicing)


@needs_kernels
def test_the_encoders_attend_in_kernels_at_the_published_sizes():
    pipeline, plan = abstract_pipeline("minicpm-o")
    vision, hearing = pipeline.stages["vision"], pipeline.stages["hearing"]
    units = np.zeros((2, 16000), np.float32), *np.zeros((2, 2), np.int32)
    with use_implementation("mosaic"):
        state, batch = abstract_state(pipeline, plan, "vision"), batch_of(vision, plan["vision"], [])
        seeing = Program("vision", step_of(vision), vision).lower(state, batch, "cuda")
        listen = Program("listen", lambda model, state, inputs: model.listen(state, *inputs), hearing)
        listening = listen.lower(jax.eval_shape(lambda: hearing.empty_state(56)), units, "cuda")
    assert "span_attention" in (text := seeing.as_text(debug_info=True))
    assert "mosaic_gpu" in text
    assert "paged_attention" in listening.as_text(debug_info=True)
