"""Reads messages as docs/formats.md describes them, with none of fedsketch's code."""

import json
import struct

import safetensors.torch
import torch

from tests.release.comparing import differences, plain

KINDS = dict(enumerate("start upload update request answer hello ask secure lost save memory".split(), 1))  # noqa: SIM905
_HEADER = struct.Struct("<4sBBBBIIQ")
_FIELDS = ("magic", "format", "kind", "phase", "zero", "round", "client", "tag")
# Optional tensors that the release did not send. Any other new one fails, since it may be a release of its own.
_ADDED = {"start": ["run"], "hello": ["real"]}


def parsed(data):
    """The header's fields, and the tensors."""
    header, body = dict(zip(_FIELDS, _HEADER.unpack_from(data), strict=True)), data[_HEADER.size :]
    header |= {"magic": header["magic"].decode(), "kind": KINDS[header["kind"]]}
    return header, safetensors.torch.load(body) if body else {}


def uploaders(heard):
    """The round and the client of each upload."""
    return [[header["round"], header["client"]] for header, _ in map(parsed, heard) if header["kind"] == "upload"]


def meaning(data):
    """All of a message that a second run under repeatable noise must repeat."""
    header, tensors = parsed(data)
    tensors = {name: x for name, x in tensors.items() if name not in _ADDED.get(header["kind"], [])}
    message = {"header": header}
    if header["kind"] == "start":
        message["setup"] = _setup(json.loads(bytes(tensors.pop("setup").tolist())))
    message["tensors"] = plain(tensors)
    for name, x in tensors.items():
        described = message["tensors"][name]
        if header["kind"] == "secure":  # keys, shares and masks are always secret; the update shows their total
            del described["values"]
        elif f"{name}.scale" in tensors or (name == "table" and "key" in tensors):
            del described["values"]
            described["levels"] = (torch.stack([x & 15, x >> 4], -1) if x.dtype == torch.uint8 else x).ravel().tolist()
    return message


def _setup(setup):
    if setup["plan"]["unit"] == "client":  # nothing there depends on the number of examples
        setup["settings"].pop("examples", None)
    if setup["plan"]["cycle"] == 1:  # either way, every client joins every round
        setup["plan"]["cycle"] = None
    return setup


def message_differences(today, released, tolerance):
    """Of two lists of meanings. Only the start's JSON may gain fields."""
    kinds = [[message["header"]["kind"] for message in side] for side in (today, released)]
    if kinds[0] != kinds[1]:
        return [f"the messages are {kinds[0]}, and the release's were {kinds[1]}"]
    found = []
    for number, (ours, theirs) in enumerate(zip(today, released, strict=True)):
        where = "message {} ({kind}, round {round}, client {client})".format(number, **theirs["header"])
        for part in theirs:
            allowed = 1e-9 if part == "setup" else tolerance
            found += differences(ours[part], theirs[part], allowed, may_grow=part == "setup", where=f"{where} {part}")
    return found
