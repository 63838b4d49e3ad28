"""Which tokenizer and generation files a saved model gets, where its folder may hold another model's."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from ..text import read_text
from .files import COMPANIONS, CONFIG, WEIGHTS, Files, read_json

NOTE = "minitp_companions"  # in the weights' metadata: a hash of each file that came with their source


def contents(files: Files | None) -> dict[str, bytes]:
    return {path.name: _as_utf8(path) for path in (files.companions(endure=ConnectionError) if files else [])}


def note(ours: dict[str, bytes]) -> str:
    return json.dumps(_hashes(ours), sort_keys=True)


def changes(folder: Path, ours: dict[str, bytes], settings: dict[str, object]) -> tuple[list[str], list[str]]:
    """The files to write, and those to remove. What a user has put there, or edited, is never lost."""
    there = _hashes({name: _as_utf8(folder / name) for name in COMPANIONS if (folder / name).is_file()})
    wanted, earlier = _hashes(ours), _earlier_note(folder)
    differing = [name for name in there if there[name] != wanted.get(name)]
    lacking = [name for name in ours if name not in there]
    if not differing or not (folder / WEIGHTS).exists() or _is_same_source(folder, earlier, wanted, settings):
        return lacking, []
    if foreign := [name for name in differing if there[name] != (earlier or {}).get(name)]:
        raise FileExistsError(
            f"it holds another model, whose {', '.join(foreign)} would be taken for this one's. Remove "
            f"{'that' if len(foreign) == 1 else 'those'}, or choose another folder"
        )
    return lacking + [name for name in differing if name in ours], [name for name in differing if name not in ours]


def _is_same_source(folder: Path, earlier: dict[str, str] | None, wanted: dict[str, str], settings: dict) -> bool:
    """A file that the hub could not supply, then or now, says nothing. Without a note, only config.json can tell."""
    if earlier is not None and any(earlier[name] != wanted[name] for name in earlier.keys() & wanted.keys()):
        return False
    with suppress(OSError, ValueError):
        return read_json(folder / CONFIG) | {"dtype": None} == settings | {"dtype": None}
    return False


def _earlier_note(folder: Path) -> dict[str, str] | None:
    with suppress(OSError, SafetensorError, KeyError, ValueError), safe_open(folder / WEIGHTS, "pt") as file:
        return json.loads((file.metadata() or {})[NOTE])
    return None


def _as_utf8(path: Path) -> bytes:
    """transformers reads only plain UTF-8. What is not text is copied as it is."""
    with suppress(ValueError):
        if path.suffix != ".model":
            return read_text(path).encode()
    return path.read_bytes()


def _hashes(files: dict[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
