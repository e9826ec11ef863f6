"""The memory of conversations at the published sizes, with shapes for weights."""

import functools

import jax
import pytest

from omnijax.api.chat_loading import opened_chat
from omnijax.api.chat_memory import divide_memory
from omnijax.duplex.plan import make_plan, usual_pages, vocoders_for
from omnijax.duplex.steps import empty_state
from omnijax.engine.plan import context_rows, num_bytes
from omnijax.errors import DeviceMemoryError, InputError

CARD = 76_000_000_000  # what JAX gets of 80 GB


@pytest.fixture(scope="module")
def published():
    with opened_chat("minicpm-o", random_weights=True) as (files, table):
        model = table.abstract("bfloat16")
        return model.pipeline(True), model.duplex(files, True)


@pytest.fixture
def divide(published):
    return functools.partial(divide_memory, *published, max_streams=None, for_server=True, gpu=True)


def test_a_card_of_80_gb_holds_over_40_conversations_in_16_voices_beside_replies(published, divide):
    (replies, plan), model = divide(CARD, max_conversations=None), published[1]
    assert plan.slots > 40
    assert plan.pages - plan.lent_pages >= plan.slots * usual_pages(model.facts)
    assert plan.vocoders >= vocoders_for(plan.slots, 16)
    assert replies["thinker"].slots >= 2
    assert context_rows(replies) >= 4096
    state = num_bytes(jax.eval_shape(lambda: empty_state(model, plan))) + plan.vocoders * model.vocoder_bytes()[0]
    assert plan.num_bytes - 3e9 < state < plan.num_bytes - 1e9


@pytest.mark.parametrize("count", [1, 40, 56, 88])
def test_a_number_that_is_asked_for_fits_its_room(published, count):
    plan = make_plan(published[1], 50_000_000_000, most=count, gpu=True, exact=True)
    assert (plan.slots, plan.num_bytes <= 50e9) == (count, True)
    assert plan.vocoders >= vocoders_for(count, 1)
    assert plan.pages >= count * (usual_pages(published[1].facts) if count <= 40 else 23)


def test_a_small_card_only_replies_and_too_many_conversations_are_an_error(published, divide, caplog):
    assert divide(24_500_000_000, max_conversations=None)[1] is None
    assert "only reply in turns" in caplog.text
    with pytest.raises(DeviceMemoryError, match=r"200 conversations need .* lower --max-conversations"):
        make_plan(published[1], 50_000_000_000, most=200, gpu=True, exact=True)
    with pytest.raises(InputError, match="max_conversations"):
        divide(CARD, max_conversations=-1)
