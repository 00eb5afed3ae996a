"""Hugging Face tokenizers, stored as their JSON. Their classes stay untrusted: constructors read files."""

from typing import Any

from tokenizers import Tokenizer

from graphser.errors import Unstorable
from graphser.rules import reduces


def from_json(text: str, encode_special_tokens: bool) -> Tokenizer:
    """Files name this function."""
    tokenizer = Tokenizer.from_str(text)
    tokenizer.encode_special_tokens = encode_special_tokens
    return tokenizer


@reduces(Tokenizer)
def as_json(tokenizer: Tokenizer) -> tuple[Any, ...]:
    try:
        text = tokenizer.to_str()
    except Exception as error:
        raise Unstorable(
            f"the tokenizer has a part written in Python ({error}). Use built-in parts"
        ) from error
    return from_json, (text, tokenizer.encode_special_tokens), getattr(tokenizer, "__dict__", None) or None
