"""Loads the parts of a Hugging Face model, by name or folder. Neither pickled weights nor its own code is loaded."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from fedsketch.errors import FedsketchError
from fedsketch.tasks.request import optional

CHOICE = "a Hugging Face name or folder with a / in it"  # for a list of a task's models
_NO_LIMIT = 10**6  # a tokenizer that knows of no limit names a larger one


def is_named(model: str | None) -> bool:
    return "/" in (model or "")


def transformers() -> ModuleType:
    return optional("transformers", "text")


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Without progress bars, and without the library's advice on layers that a task replaces anyway."""
    logging = transformers().logging
    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()


@contextlib.contextmanager
def _reading(name: str) -> Iterator[str]:
    source = str(Path(name).expanduser()) if name.startswith("~") else name
    if source.startswith((".", "/")) and not Path(source).is_dir():
        raise FedsketchError(f"the model's folder {name} does not exist")
    try:
        yield source
    except FedsketchError:
        raise
    except Exception as error:  # the libraries have no common class for a damaged or unsuitable file
        reason = next(iter(str(error).strip().splitlines()), repr(error))
        raise FedsketchError(f"cannot load the model {name}: {reason}") from None


def load(kind: str, name: str, **options: Any) -> Any:
    """`kind` is one of the library's Auto classes."""
    with _reading(name) as source:
        return getattr(transformers(), kind).from_pretrained(source, trust_remote_code=False, **options)


def json_file(name: str, file: str) -> Any:
    """None if the model has no such file."""
    with _reading(name) as source:
        path = transformers().utils.cached_file(source, file, _raise_exceptions_for_missing_entries=False)
        return json.loads(Path(path).read_bytes()) if path else None


def _require_safetensors(name: str) -> None:
    """These are the ways in which a model's files can make the library read a pickle, whatever it is told."""
    if json_file(name, "adapter_config.json") is not None:
        raise FedsketchError(f"{name} is an adapter: merge it into its base model first, with peft's merge_and_unload")
    config, index = (json_file(name, file) or {} for file in ("config.json", "model.safetensors.index.json"))
    files = [config.get("transformers_weights") or ".safetensors", *index.get("weight_map", {}).values()]
    if others := [file for file in files if not str(file).endswith(".safetensors")]:
        raise FedsketchError(f"the model {name} has weights in {others[0]!r}, and only safetensors are loaded")


def weights(kind: str, name: str, dtype: str | None, **options: Any) -> Any:
    with _reading(name):
        _require_safetensors(name)
    # A config may name kernels to be fetched from the hub, which are code. With None the library picks its own.
    options = {"attn_implementation": None, "experts_implementation": None} | options
    return load(kind, name, dtype=getattr(torch, dtype or "float32"), use_safetensors=True, **options)


def tokenizer(name: str) -> Any:
    loaded = load("AutoTokenizer", name)
    if not loaded.encode("a", add_special_tokens=False):
        raise FedsketchError(f"the model {name} comes without a tokenizer")
    return loaded


def most_tokens(config: Any, tokenizer: Any) -> int:
    """The longest input that the model says that it takes."""
    return min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", None) or _NO_LIMIT, _NO_LIMIT)


def context(asked: int | None, usual: int, most: int, name: str) -> int:
    if asked and asked > most:
        raise FedsketchError(f"context is {asked}, and {name} takes at most {most} tokens")
    return asked or min(usual, most)
