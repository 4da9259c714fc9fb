"""The index of earlier outputs, against a search of all of them."""

import random

from nebulajax.protocol.steps import REFERENCE_TOKENS
from nebulajax.sched.speculation.suffixes import SuffixIndex


def contains(text, part):
    return any(text[start : start + len(part)] == part for start in range(len(text)))


def test_it_shows_only_its_owners_texts_however_often_the_ring_has_wrapped():
    pick, index, texts, hits = random.Random(0), SuffixIndex(1024), {-5: [], 2**62: []}, 0
    for _ in range(300):
        owner = pick.choice(list(texts))
        texts[owner].append(text := pick.choices(range(2), k=pick.randint(1, 300)))
        index.add(owner, text)
        for asker, own in texts.items():
            key = pick.choices(range(2), k=6)
            if found := index.find(asker, key):
                assert found[:6] == key and len(found) <= REFERENCE_TOKENS
                assert any(contains(text, found) for text in own[-30:])
                hits += 1
    assert hits > 300


def test_a_key_is_followed_by_what_came_after_it_last():
    index = SuffixIndex(1024)
    index.add(1, [1, 2, 3, 4, 5, 6, 7, 8])
    index.add(1, [0, 1, 2, 3, 4, 5, 6, 9])
    assert index.find(1, [1, 2, 3, 4, 5, 6]) == [1, 2, 3, 4, 5, 6, 9]
    assert index.find(1, [2, 3, 4, 5, 6, 7]) == [2, 3, 4, 5, 6, 7, 8]
    assert index.find(2, [1, 2, 3, 4, 5, 6]) == []
