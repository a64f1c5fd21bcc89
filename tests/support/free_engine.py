"""`cbench serve` with an executor that costs nothing, and a checkpoint whose text is known in advance.

The token at position p is p, and the tokens below 256 are bytes. So a prompt of 97 tokens is followed by "abc…".
"""

import json
import os
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from benchmarks.server import FREE_EXECUTOR
from tests.support.commands import serving

BOS, EOS, VOCAB_SIZE, MAX_CONTEXT = 256, 257, 258, 8192
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{% if add_generation_prompt %}>{% endif %}"
)


def byte_tokenizer():
    # A byte-level tokenizer writes a printable byte as itself, and the others, in order, from U+0100 on.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    substitutes = iter(character for character in alphabet if ord(character) > 255)
    vocab = {chr(byte) if chr(byte) in alphabet else next(substitutes): byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return tokenizer


def write_checkpoint(folder: Path, tokenizer=None, chat_template=TEMPLATE):
    config = {"architectures": ["LlamaForCausalLM"], "vocab_size": VOCAB_SIZE, "eos_token_id": EOS}
    config |= {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": MAX_CONTEXT}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": chat_template, "eos_token": "</s>"}))
    (tokenizer or byte_tokenizer()).save(str(folder / "tokenizer.json"))
    return folder


def serving_free(*flags, step_s=0):
    path = os.pathsep.join(filter(None, [str(FREE_EXECUTOR), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "FREE_EXECUTOR_STEP_S": str(step_s)}
    return serving("--random-weights", *flags, env=environment)
