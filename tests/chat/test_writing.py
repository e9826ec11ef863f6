from hypothesis import given
from hypothesis import strategies as st

from omnijax.chat.writing import ReplyText

_TEXT = st.text("ab é好🙂", max_size=12)


@given(
    _TEXT, st.lists(st.integers(1, 5), min_size=48, max_size=48), st.lists(_TEXT.filter(bool), max_size=2), st.data()
)
def test_text_is_whole_characters_up_to_a_stop_however_it_is_cut_into_tokens(text, sizes, stops, data):
    stops = [stop[:3] for stop in stops] + data.draw(st.sampled_from([[], [text[3:5] or "b"]]))
    rest, pieces = text.encode(), []
    while rest:
        pieces.append(rest[: sizes[len(pieces)]])
        rest = rest[len(pieces[-1]) :]
    writer, given_out = ReplyText(pieces.__getitem__, stops, ()), ""
    for token in range(len(pieces)):
        given_out += writer.add(token)
        assert given_out.encode().startswith(b"".join(pieces[: writer.num_certain]))
    given_out += writer.end()
    assert given_out == writer.text
    assert not any(stop in given_out for stop in stops)
    if writer.has_stopped:
        assert any(text.startswith(given_out + stop) for stop in stops)
    else:
        assert (given_out, writer.num_certain) == (text, len(pieces))


def test_what_may_begin_a_stop_is_held_until_it_is_known():
    writer = ReplyText([b"one <", b"b", b"> two <", b"/", b"s>"].__getitem__, ["</s>"], ())
    assert [(writer.add(token), writer.num_certain) for token in range(5)] == [
        ("one ", 0),
        ("<b", 2),
        ("> two ", 2),
        ("", 2),
        ("", 2),
    ]
    assert writer.has_stopped


def test_a_stop_token_ends_the_text_and_is_no_part_of_it():
    writer = ReplyText([b"a<", b"b"].__getitem__, ["<x"], [1])
    assert [writer.add(0), writer.add(1), writer.add(0), writer.tokens] == ["a", "<", "", [0, 1]]
