"""Processes that share a GPU, and models too large for one message. What torch says of the card is made up."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from fedsketch import Clipper, FedsketchError
from fedsketch.clipping import memory
from fedsketch.clipping.grouping import Group
from fedsketch.config.devices import pick_device
from fedsketch.engines import mpi
from fedsketch.federation import wire
from fedsketch.privacy.mechanisms.exchange import PlainSum
from tests.small_runs import trained

GPU, GIB = torch.device("cuda", 0), 2**30


@pytest.fixture
def card(monkeypatch):
    """Four cards of 64 GiB. The test may change what is `free` and `allocated`, and which is `current`."""
    state = SimpleNamespace(free=64 * GIB, allocated=0, current=0, total_memory=64 * GIB, fraction=1.0)
    answers = {
        "is_available": lambda: True,
        "device_count": lambda: 4,
        "current_device": lambda: state.current,
        "set_device": lambda index: setattr(state, "current", index),
        "get_device_properties": lambda _: state,
        "get_per_process_memory_fraction": lambda _: state.fraction,
        "mem_get_info": lambda _: (state.free, state.total_memory),
        "memory_allocated": lambda _: state.allocated,
        "memory_reserved": lambda _: state.allocated,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    monkeypatch.delenv(memory.SHARERS_VARIABLE, raising=False)
    return state


def test_a_process_makes_its_card_the_current_one(card):
    for name, rank, index in [("auto", 6, 2), ("auto", 6, 2), ("cuda", 0, 2), ("cuda:1", 3, 1)]:
        assert (pick_device(name, rank), card.current) == (torch.device("cuda", index), index)
    with pytest.raises(FedsketchError, match="sees 4"):
        pick_device("cuda:4")


def test_a_microbatch_takes_half_of_what_is_left_of_the_processs_share(card, monkeypatch):
    def gib(fixed=False):
        return memory.SavedBytes(nn.Linear(1, 1)).examples_that_fit(1, 0, GPU, fixed) / GIB

    assert (gib(), gib(fixed=True)) == (32, 8)
    monkeypatch.setenv(memory.SHARERS_VARIABLE, "8")
    assert (gib(), gib(fixed=True)) == (4, 4)
    card.allocated = 2 * GIB
    assert (gib(), gib(fixed=True)) == (3, 4)
    card.free = GIB
    assert (gib(), gib(fixed=True)) == (0.5, 4)
    card.fraction = 1 / 32
    assert gib(fixed=True) == 1


def squared_output(model, batch):
    return model(batch[0]).square().sum(1)


@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize("by_unit", [False, True])
def test_a_pass_that_runs_out_of_memory_runs_again_in_halves_and_counts_once(monkeypatch, when, by_unit):
    def tight(model, batch):
        def allocate(*_):
            if len(batch[0]) > room:
                failed.append(len(batch[0]))
                raise torch.OutOfMemoryError

        hidden = model[0](batch[0])
        allocate() if when == "forward" else hidden.register_hook(allocate)
        return model[1](hidden).square().sum(1)

    def clipped(clipper):
        found = clipper.by_unit(batch, torch.arange(23) % 7) if by_unit else clipper(batch)
        return found.table, found.norms

    monkeypatch.setattr("gc.collect", lambda: None)
    model, batch = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2)), (torch.randn(23, 4),)
    clipper, room, failed = Clipper(model, tight, 0.5), 23, []
    expected, room = clipped(clipper), 5
    for _ in range(2):
        torch.testing.assert_close(clipped(clipper), expected)
    assert failed == [23, 7]
    room = 0
    with pytest.raises(torch.OutOfMemoryError):
        clipped(clipper)


def test_a_pass_that_has_begun_to_add_is_not_run_again(monkeypatch):
    def add_and_fail(*args, add=Group.add_to):
        monkeypatch.undo()
        add(*args)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Group, "add_to", add_and_fail)
    with pytest.raises(torch.OutOfMemoryError):
        Clipper(nn.Linear(4, 2), squared_output, 0.5)((torch.randn(8, 4),))


def test_a_flower_worker_keeps_the_models_that_fit_in_a_quarter_of_its_share(card, monkeypatch):
    cache = pytest.importorskip("fedsketch.engines.flower.cache")
    nodes, built = cache.NodeCache(), []

    def serve(key):
        clients = SimpleNamespace(replica=SimpleNamespace(device=GPU))
        return nodes.get(key, lambda: built.append(key) or SimpleNamespace(clients=clients))

    monkeypatch.setattr(cache.gc, "collect", lambda: None)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: size * len(nodes._nodes))
    size = GIB
    for key in [*range(16), *range(16), 16, 1, 0]:
        serve(key)
    assert built == [*range(17), 0]
    size = 7 * GIB
    serve(5)
    assert list(nodes._nodes) == [1, 0, 5]


def test_flower_starts_few_workers_for_a_card(monkeypatch):
    launcher = pytest.importorskip("fedsketch.engines.flower.launcher")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    assert launcher._federation(16, 1).endswith("num-cpus=4 client-resources-num-gpus=0.25")
    assert launcher._federation(16, 0).endswith("num-cpus=1 client-resources-num-gpus=0.0")


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA"), RuntimeError("DefaultCPUAllocator: can't allocate")])
def test_a_servers_full_memory_is_not_blamed_on_an_upload(monkeypatch, tmp_path, error):
    def fail(*_):
        raise error

    with monkeypatch.context() as patch, pytest.raises(RuntimeError) as caught:
        patch.setattr(torch.Tensor, "to", fail)
        wire.decode(wire.Message(wire.Kind.UPLOAD, 0, {"table": torch.ones(1)}).encode())
    assert caught.value is error
    monkeypatch.setattr(PlainSum, "add", fail)
    with pytest.raises(RuntimeError) as caught:
        trained(tmp_path, privacy=False)
    assert caught.value is error


LETTER = [bytes(range(100)) * n for n in (0, 1, 3, 2, 0, 1, 1, 1, 1, 1, 1, 4)]


def test_a_long_letter_crosses_flower_in_chunks(monkeypatch):
    records = pytest.importorskip("fedsketch.engines.flower.records")
    from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects
    from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents

    assert not records.wrap("run", LETTER).array_records
    monkeypatch.setattr(records, "_MOST_IN_ONE_PIECE", 100)
    monkeypatch.setattr("flwr.app.message.array.FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE", 64)
    content = records.wrap("run", LETTER)
    pieces = {id: each.deflate() for id, each in get_all_nested_objects(content).items()}
    assert not any(LETTER[1] in piece for piece in pieces.values())
    assert records.unwrap(inflate_object_from_contents(content.object_id, pieces)) == ("run", LETTER)
    del content.array_records["fedsketch-long"]["3"]
    with pytest.raises(FedsketchError, match="not fedsketch's"):
        records.unwrap(content)


def test_a_long_letter_crosses_mpi_in_parts(monkeypatch):
    class World:
        def Isend(self, data, rank, tag):
            sent.append((tag, bytes(data)))

        def Iprobe(self, rank, status):
            if sent:
                status.tag, status.Get_count = sent[0][0], sent[0][1].__len__
            return bool(sent)

        def Irecv(self, buffer, rank, tag):
            buffer[:] = sent.pop(0)[1]
            return SimpleNamespace(Test=iter([len(sent) % 2, True]).__next__)  # every other part stalls

    monkeypatch.setattr(mpi, "_mpi", lambda: SimpleNamespace(Status=SimpleNamespace))
    monkeypatch.setattr(mpi, "_LARGEST_PART", 100)
    sent, inbox = [], mpi._Inbox(World())
    mpi._send(World(), 1, LETTER)
    assert max(len(data) for _, data in sent) == 100
    arrived = list(filter(None, (inbox.take(1) for _ in range(99))))
    assert arrived == [*((mpi._MESSAGE, data) for data in LETTER), (mpi._END, b"")]
