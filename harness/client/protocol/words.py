"""Words that are one token each, so that a text of n words has n tokens."""

import re
from typing import Any

from cbench.harness.tokenizer import count_tokens

# Common enough to be one token, after a space, in the vocabularies in wide use.
COMMON_WORDS = """
about after again air all also always and animal answer area around back because before begin between big black blue
body book both bring build call car carry change child city close cold come could country cover cut dark day deep door
down draw each early earth east end enough even ever every eye face fact fall family far fast father feel field find
fire first fish five follow food form four free friend from full game give good great green ground group grow half hand
hard have head hear heart help here high hold home horse hour house idea just keep kind know land large last late learn
leave left letter life light line list little live long look love low main make many map mark may mean mind money more
morning most mother move much music must name near need never new next night north note now number often old once only
open order other over own page paper part people picture place plan plant play point power problem question quick rain
read real red rest right river road rock room round run same school sea second see seem set ship short show side simple
small snow some song soon sound south space stand star start state stay step still stop story street strong study such
sun sure table take talk tell than that the their then there these thing think three time today together town tree true
try turn two under until use very voice walk want watch water way week well west when where while white whole why wind
with word work world write year young
""".split()  # noqa: SIM905


def single_token_words(tokenizer: Any) -> list[str]:
    decoded = tokenizer.decode_batch([[token] for token in range(min(tokenizer.get_vocab_size(), 5000))])
    words = sorted({word for word in map(str.strip, decoded) if re.fullmatch("[a-z]{3,}", word)})
    baseline, *counts = count_tokens(tokenizer, ["a", *(f"a {word}" for word in words)])
    found = [word for word, count in zip(words, counts, strict=True) if count == baseline + 1]
    return found if len(found) >= 20 else COMMON_WORDS
