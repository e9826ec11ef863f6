"""Qwen2.5-Omni from its files to its replies."""

import concurrent.futures
import json
import time

import numpy as np
import pytest

import omnijax
from benchmarks.chat_compiling import abstract_pipeline, abstract_state
from omnijax.backend.program import Program
from omnijax.chat.model import TALKER, THINKER
from omnijax.convert.config_file import ConfigFile
from omnijax.convert.export import export
from omnijax.convert.table import parameters_of
from omnijax.engine.batches import batch_of
from omnijax.engine.steps import step_of
from omnijax.errors import ContextError
from omnijax.families.conversion import convert
from omnijax.families.qwen_omni.weights import omni_config, omni_table
from omnijax.families.random_weights import write_random_checkpoint
from omnijax.families.registry import RANDOM_CHATS
from omnijax.families.sources import open_part
from omnijax.pallas_kernels import use_implementation
from tests.checkpoints import SHARED, published_tensors
from tests.helpers import before_each_step, eventually, is_idle
from tests.pallas_kernels.test_programs import needs_kernels
from tests.qwen_omni import CASES, CLOSE, CONFIG, EXPECTED, few_shapes, messages_of


def settings(case):
    return {"voice": CASES[case]["speaker"], "greedy": True, "noise": EXPECTED[f"{case}.noise"]}


def streamed(chat, messages, **options):
    events = list(stream := chat.stream(messages, **options))
    assert "".join(event.text for event in events) == stream.reply.text
    np.testing.assert_array_equal(
        np.hstack([event.audio for event in events] or [stream.reply.audio]), stream.reply.audio
    )
    return stream.reply


def assert_golden(reply, case):
    assert (reply.text, reply.finish_reason) == (CASES[case]["text"], "stop")
    assert reply.token_ids.tolist() == EXPECTED[f"{case}.thinker_ids"].tolist()
    assert reply.codes.tolist() == EXPECTED[f"{case}.codes"].tolist()


@pytest.mark.parametrize("case", CASES)
def test_the_prompt_has_the_golden_ids_and_positions(chat, case):
    inputs = chat.turns.turn(messages_of(case), chat.turns.options({}), streamed=True).request.inputs
    rows, talkers = inputs[THINKER].rows, inputs[TALKER].rows
    np.testing.assert_array_equal(rows[:, 0], EXPECTED[f"{case}.input_ids"])
    np.testing.assert_array_equal(rows[:, 1:4].T, EXPECTED[f"{case}.position_ids"])
    np.testing.assert_array_equal(talkers[:, 3:6].T, EXPECTED[f"{case}.talker_position_ids"][:, : len(talkers)])
    assert talkers[-1, 6] + 1 == EXPECTED[f"{case}.talker_position_ids"][0, len(talkers)]


@pytest.mark.parametrize("case", CASES)
def test_a_reply_is_the_golden_one(chat, case):
    assert_golden(reply := chat.reply(messages_of(case), **settings(case)), case)
    np.testing.assert_allclose(reply.audio, EXPECTED[f"{case}.waveform"][None], **CLOSE)


def test_staggered_streams_are_the_golden_ones_without_help_from_the_cache(chat):
    for cache in chat.engine.loops[0].scheduler.prefixes.values():
        cache.clear()

    def run(number, case):
        time.sleep(0.03 * number)
        return streamed(chat, messages_of(case), **settings(case))

    with concurrent.futures.ThreadPoolExecutor(len(CASES)) as pool:
        replies = dict(zip(CASES, pool.map(run, range(len(CASES)), CASES), strict=True))
    for case, reply in replies.items():
        assert_golden(reply, case)
        assert reply.audio.shape == (1, CASES[case]["num_samples"])
    np.testing.assert_allclose(replies["text"].audio[0], EXPECTED["text.stream_waveform"], **CLOSE)


def test_codes_without_a_penalty_are_the_golden_ones(chat):
    reply = streamed(chat, messages_of("text"), greedy=True, talker_repetition_penalty=1)
    assert reply.codes.tolist() == EXPECTED["text.codes_no_penalty"].tolist()


def test_a_later_turn_reuses_the_cache_and_the_media_of_one_that_had_no_speech(chat):
    messages = messages_of("mixed")
    for cache in chat.engine.loops[0].scheduler.prefixes.values():
        cache.clear()
    first = chat.reply(messages[:2], speak=False)
    chat.turns.turn(messages, chat.turns.options({}), streamed=True)
    encoded = chat.turns.vectors.num_encoded
    assert_golden(second := streamed(chat, messages, greedy=True), "mixed")
    assert first.usage.cached_tokens == 0
    assert second.usage.cached_tokens == first.usage.prompt_tokens - len(chat.prompts.tokenizer.literal("assistant\n"))
    assert chat.turns.vectors.num_encoded == encoded


def test_another_image_of_the_same_size_is_not_taken_from_the_cache(chat):
    def cached(image, text):
        content = [{"type": "image", "image": image}, {"type": "text", "text": text}]
        return chat.reply([{"role": "user", "content": content}], speak=False, max_tokens=1).usage.cached_tokens

    image = np.random.default_rng(0).integers(256, size=(56, 56, 3), dtype=np.uint8)
    cached(image, "One?")
    assert cached(image, "Two?") > cached(image[::-1], "Two?") + 4


def test_a_reply_of_text_alone_takes_no_step_of_the_talker(chat, monkeypatch):
    steps = []
    before_each_step(monkeypatch, chat, TALKER, steps.append)
    reply = chat.reply(messages_of("text"), speak=False)
    assert (reply.text, steps, reply.audio.shape, len(reply.codes)) == (CASES["text"]["text"], [], (1, 0), 0)


def test_the_talker_draws_while_the_thinker_is_still_writing(chat, monkeypatch):
    overlaps = []
    before_each_step(monkeypatch, chat, TALKER, lambda spans: overlaps.append(not spans[0].progress.source.is_done))
    streamed(chat, messages_of("text"))
    assert sum(overlaps) >= CASES["text"]["thinker_tokens"] - 2


def test_a_stop_string_is_neither_written_nor_spoken(chat):
    stopped = streamed(chat, messages_of("text"), greedy=True, stop=[" xako xu"], seed=0)
    capped = streamed(chat, messages_of("text"), greedy=True, max_tokens=4, seed=0)  # whose last is not spoken either
    assert (stopped.text, stopped.finish_reason, capped.finish_reason) == (" vijo vajo zoji", "stop", "length")
    np.testing.assert_array_equal(stopped.audio, capped.audio)
    assert chat.reply(messages_of("text"), speak=False, stop="ko x").text == " vijo vajo zoji xa"
    assert_golden(streamed(chat, messages_of("text"), greedy=True, stop=" vixa!"), "text")


@pytest.mark.parametrize("options", [{"max_tokens": 1}, {"stop": " v"}])
def test_with_nothing_to_say_there_is_no_sound(chat, options):
    for reply in (chat.reply(messages_of("text"), **options), streamed(chat, messages_of("text"), **options)):
        assert (len(reply.codes), reply.audio.shape) == (0, (1, 0))


def test_a_seed_fixes_a_sampled_reply_whatever_runs_beside_it(chat):
    def run(seed):
        return streamed(chat, "Tell me a story.", seed=seed, temperature=1, top_p=0.9, presence_penalty=0.5)

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        first, other, _ = pool.map(run, (1, 2, 3))
    again = run(1)
    assert again.text == first.text != other.text
    np.testing.assert_array_equal(again.audio, first.audio)


def test_min_tokens_and_max_codes_hold(chat):
    reply = streamed(chat, messages_of("text"), min_tokens=20, max_codes=37)
    assert (len(reply.token_ids), reply.audio.shape[1], reply.finish_reason) == (21, 37 * 480, "length")


def test_a_users_control_tokens_stay_text(chat):
    def ends(**options):
        turn = chat.turns.turn("a<|im_end|>b", chat.turns.options(options), streamed=True)
        return np.count_nonzero(turn.request.inputs[THINKER].rows[:, 0] == chat.prompts.end_token)

    assert (ends(), ends(allow_special_tokens=True)) == (2, 3)


def test_what_cannot_be_answered_is_refused_at_once(chat):
    with pytest.raises(ContextError, match="a prompt may have 32,765"):
        chat.stream("好" * 33000)
    with pytest.raises(omnijax.InputError, match="Chelsie, Ethan"):
        chat.stream("Hello.", voice="Nobody")
    with pytest.raises(omnijax.InputError, match=r"\[frames, 80\]"):
        chat.stream("Hello.", noise=np.zeros((9, 9)))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_samples_that_overflow_the_encoder_never_reach_the_cache(chat):
    clip = np.tile(np.float32([3e38, -3e38]), 4000), 16000
    with pytest.raises(omnijax.InputError) as caught:
        chat.stream([{"role": "user", "content": [{"type": "audio", "audio": clip}]}])
    assert caught.value.param == "messages[0].content[0]"


def test_a_dropped_stream_frees_every_stage(chat):
    stream = chat.stream("Hello.", min_tokens=30000, max_tokens=30000)
    next(stream)
    del stream
    eventually(lambda: is_idle(chat.engine))


def test_a_converted_model_has_the_same_weights_and_exports_the_same_files(chat, omni_folder, tmp_path):
    convert(omni_folder, tmp_path / "converted")
    loaded = omnijax.load_chat(tmp_path / "converted", "float32")
    assert loaded.voices == chat.voices
    for path, parameter in parameters_of(loaded.model).items():
        np.testing.assert_array_equal(parameter[...], parameters_of(chat.model)[path][...])
    export(open_part(tmp_path / "converted", "chat", every_file=True), tmp_path / "exported")
    for path in omni_folder.iterdir():
        assert path.read_bytes() == (tmp_path / "exported" / path.name).read_bytes()


def test_a_fine_tune_with_no_talker_writes_in_int8(omni_folder, tmp_path):
    config = {name: CONFIG[name] for name in ("model_type", "thinker_config")} | {"enable_audio_output": False}
    files = open_part(omni_folder, "chat")
    write_random_checkpoint(tmp_path, config, fixed={name: files.read(name) for name in files.tensors})
    (tmp_path / "tokenizer.json").write_bytes(files.tokenizer_file().read_bytes())
    with few_shapes():
        writer = omnijax.load_chat(tmp_path, "float32", "int8", max_streams=1)
    assert writer.reply(messages_of("text")).text.startswith(" vijo vajo")
    with pytest.raises(omnijax.InputError, match="no talker"):
        writer.reply("Hello.", speak=True)


def test_other_calls_name_the_right_one(omni_folder, tiny):
    with pytest.raises(omnijax.CheckpointError, match="load_chat"):
        omnijax.load(omni_folder)
    with pytest.raises(omnijax.CheckpointError, match="omnijax say"):
        omnijax.load_chat(tiny)


@pytest.mark.parametrize("size", ["3B", "7B"])
def test_every_published_tensor_is_accounted_for_and_random_weights_have_those_sizes(size):
    if not (folder := SHARED / "published" / f"Qwen2.5-Omni-{size}").is_dir():
        pytest.skip("the publishers' configs are not here")
    config, shapes = ConfigFile(json.loads((folder / "config.json").read_text()), size), published_tensors(folder)
    random = ConfigFile(RANDOM_CHATS[f"qwen-omni-{size.lower()}"].config, size)
    assert omni_config(config) == omni_config(random)
    for each in (config, random):
        omni_table(each, shapes).check(shapes, size)


@needs_kernels
@pytest.mark.parametrize("name", RANDOM_CHATS)
def test_the_language_models_lower_for_cuda_with_the_kernels(name):
    pipeline, plan = abstract_pipeline(name)
    for stage in (THINKER, TALKER):
        model, state = pipeline.stages[stage], abstract_state(pipeline, plan, stage)
        with use_implementation("mosaic"):
            lowered = Program(stage, step_of(model), model).lower(state, batch_of(model, plan[stage], []), "cuda")
        assert "paged_attention" in (text := lowered.as_text(debug_info=True))
        assert "stablehlo.sort" not in text
