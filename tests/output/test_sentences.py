import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamakv.output.sentences import LONGEST, Sentences


def split(text, size, **options):
    splitter = Sentences(**options)
    found = [s for at in range(0, len(text), size) for s in splitter.push(text[at : at + size])]
    return found + splitter.flush()


@pytest.mark.parametrize("size", [1, 3, 999])
@pytest.mark.parametrize(
    "marked",
    [
        "Dr. Smith paid $3.14 at 5 p.m. today.| He left!| Why?| No end",
        "See e.g. Fig. 2 by J. K. Rowling.| Or visit example.com now.",
        "Steps:|\n1. Mix it.| Wait.|\n2. Bake it.|\n\n- Eat|\n- Rest",
        'He said "Go. Now."| Then he left.',
        "She said \u201cStop. Please.\u201d| It stopped (at once. Really).| Good.",
        'A 5" nail is long.| Use it.',
        "你好。|他说「走吧。好。」|然后走了！|再见",  # noqa: RUF001
        "Wait... what?!| Fine.",
        "**Step one.**| Mix the flour.| *Really?*| Yes.| **Bake** it.",
        "It is (see note :) fine.| Next one.| * And more.",
        '**"Stop now."**| Then go on.',
        "Open it.| `ls` lists files.",
        "That is James' book.| 'Hello,' he said.",
        "Sorry :( That is sad.| Try again.| Good luck :) Bye.",
    ],
)
def test_sentences_end_where_a_speaker_would_pause(marked, size):
    found = split(marked.replace("|", ""), size)
    assert [s.text for s in found] == [part.strip() for part in marked.split("|")]


def test_a_sentence_is_released_by_the_first_letter_after_it_or_by_its_own_cjk_stop():
    splitter = Sentences()
    assert [len(splitter.push(piece)) for piece in ("Hi there", ".", " I", "好", "。")] == [
        0,
        0,
        1,
        0,
        1,
    ]


def test_only_the_first_clause_is_released_early():
    text = "Well, of 1,000 planets, one is red, and cold. It is far, too."
    found = [s.text for s in split(text, 2, first_clause=True)]
    assert found == ["Well, of 1,000 planets,", "one is red, and cold.", "It is far, too."]


@given(
    st.lists(st.sampled_from([*'aB.!" \n1,。(', "Dr.", "word " * 60, "x" * 500])),
    st.integers(1, 700),
)
def test_sentences_cover_the_text_in_order_and_are_never_endless(parts, size):
    found = split(text := "".join(parts), size)
    assert all(text[s.start : s.end] == s.text == s.text.strip() != "" for s in found)
    assert "".join("".join(s.text for s in found).split()) == "".join(text.split())
    assert all(len(s.text) <= LONGEST + 1 for s in found)
