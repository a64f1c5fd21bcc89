"""Loads a Hugging Face tokenizer and counts tokens with it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cbench.harness.errors import BadInput

_BATCH_TEXTS = 1000  # an encoding takes far more memory than its text


def load_tokenizer(name: str, *, download: bool) -> Any:
    """`name` is a tokenizer.json, its folder or a hub name. Without `download`, None unless it is on this machine."""
    path = Path(name).expanduser()
    try:
        if not (path.is_dir() or path.suffix == ".json"):
            if not download and "/" not in name:
                return None
            from huggingface_hub import hf_hub_download

            path = Path(hf_hub_download(name, "tokenizer.json", local_files_only=not download))
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(path / "tokenizer.json" if path.is_dir() else path))
    except Exception as error:  # neither library raises anything narrower
        if not download:
            return None
        reason = str(error).strip().partition("\n")[0]
        raise BadInput(f"--tokenizer {name} cannot be loaded: {reason}; give a hub name or a tokenizer.json") from error
    # Training and quantization scripts leave these set in tokenizer.json, and either one falsifies a count.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def count_tokens(tokenizer: Any, texts: Sequence[str], *, special_tokens: bool = False) -> list[int]:
    return [
        len(encoding)
        for start in range(0, len(texts), _BATCH_TEXTS)
        for encoding in tokenizer.encode_batch_fast(texts[start : start + _BATCH_TEXTS], False, special_tokens)
    ]
