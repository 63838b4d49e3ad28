"""A checkpoint's tokenizer: tokenizer.json, and what the files beside it add."""

import json
from collections.abc import Iterator
from typing import Any

from tokenizers import AddedToken, Tokenizer

from .files import TOKENIZER, Files, read_json
from .hub import NoNetwork

_SETTINGS, _SPECIAL, _ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def tokenizer_from(files: Files) -> Tokenizer:
    path = files.find(TOKENIZER)
    text = json.dumps(read_json(path))
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises nothing narrower
        raise ValueError(f"{path} is not a tokenizer: {error}.") from None

    others = {
        path.name: read_json(path)
        for path in files.companions((_SETTINGS, _SPECIAL, _ADDED), NoNetwork, "The tokenizer")
    }
    settings = others.get(_SETTINGS, {})
    try:
        _add_tokens(tokenizer, settings, others, files.name)
    except (TypeError, KeyError, AttributeError) as error:
        raise ValueError(f"{files.name} lists an added token in a form that minitp does not know: {error}.") from None
    tokenizer.encode_special_tokens = bool(settings.get("split_special_tokens"))
    return tokenizer


def _add_tokens(tokenizer: Tokenizer, settings: dict[str, Any], others: dict[str, dict[str, Any]], source: str) -> None:
    """As in transformers, the two older files count only if tokenizer_config.json has no list of its own."""
    numbered = {int(number): token for number, token in settings.get("added_tokens_decoder", {}).items()}
    if "added_tokens_decoder" not in settings:
        settings = settings | others.get(_SPECIAL, {})
        known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        numbered = {number: {"content": text} for text, number in others.get(_ADDED, {}).items() if text not in known}
    special = {token["content"]: token for token in _special_tokens(settings)}

    for number, token in sorted(numbered.items()):
        tokenizer.add_tokens([_added(token | {"special": True} if token["content"] in special else token)])
        if (found := tokenizer.token_to_id(token["content"])) != number:
            raise ValueError(
                f"{source} gives the added token {token['content']!r} the id {number}, but its {TOKENIZER} leads to "
                f"{found}. The files belong to different tokenizers."
            )
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_tokens([_added(token | {"special": True}) for text, token in special.items() if text not in known])


def _special_tokens(settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    named = [settings.get(f"{name}_token") for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    for token in filter(None, [*named, *(extra.values() if isinstance(extra, dict) else extra)]):
        yield {"content": token} if isinstance(token, str) else token


def _added(token: dict[str, Any]) -> AddedToken:
    return AddedToken(token["content"], **{flag: token[flag] for flag in _FLAGS if flag in token})
