import itertools
import math

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from fedsketch.errors import Abandoned, FedsketchError
from fedsketch.privacy.secure_sum import (
    MOST_MEMBERS,
    Member,
    SecureSumServer,
    SumTerms,
    keys,
    messages,
    packing,
    require_sound,
    sharing,
)
from fedsketch.privacy.secure_sum.messages import Phase
from fedsketch.privacy.secure_sum.terms import MOST_CELLS

IDS = (0, 3, 4, 17, 256, 70_000, 2**32 - 1, 2**32)
quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def stored(tensors):
    return safetensors.torch.load(safetensors.torch.save(tensors))


def size(tensors):
    return sum(tensor.nbytes for tensor in tensors.values())


class Round:
    """Every answer comes from a new Member; with `carry=stored`, messages and states pass through safetensors."""

    def __init__(self, ids=IDS, quorum=6, cells=37, bits=19, drops=None, context=b"run 1, round 1", carry=dict):
        self.terms = SumTerms(tuple(ids), quorum, cells, bits, context)
        self.summer, self.drops, self.carry = SecureSumServer(self.terms), drops or {}, carry
        generator = torch.Generator().manual_seed(0)
        self.values = {client: torch.randint(-(2**40), 2**40, (cells,), generator=generator) for client in ids}
        self.states = {client: {} for client in ids}
        self.asked, self.sent, self.computed = {}, {}, []

    def answer(self, client, request=None):
        def values():
            self.computed.append((self.summer.phase, client))
            return self.values[client]

        request = self.summer.request(client) if request is None else request
        reply = Member(self.terms, client, self.states[client]).respond(self.carry(request), values)
        self.states[client] = self.carry(self.states[client])
        self.asked[self.summer.phase, client], self.sent[self.summer.phase, client] = request, reply
        return self.carry(reply)

    def run(self, until=Phase.OVER):
        total = None
        while self.summer.phase < until:
            for client in sorted(self.summer.awaited, reverse=True):
                if self.drops.get(client) != self.summer.phase:
                    self.summer.receive(client, self.answer(client))
            total = self.summer.advance()
        return total

    def finishes_exactly(self):
        total = self.run()
        survivors = {client for client in self.values if self.drops.get(client, Phase.OVER) > Phase.MASKED}
        plain = sum(self.values[client] for client in survivors) % 2**self.terms.bits
        return self.summer.survivors == survivors and total.dtype == torch.int64 and torch.equal(total, plain)

    def refuses(self, client, request, reason):
        before, computed = safetensors.torch.save(self.states[client]), len(self.computed)
        with pytest.raises(FedsketchError, match=reason):
            self.answer(client, request)
        assert safetensors.torch.save(self.states[client]) == before and len(self.computed) == computed


def reaching(phase, **options):
    round = Round(**options)
    round.run(phase)
    return round


def edited(message, start, data):
    ((name, tensor),) = message.items()
    tensor = tensor.clone()
    tensor[start : start + len(data)] = torch.tensor(list(data), dtype=torch.uint8)
    return {name: tensor}


def flipped(message, index):
    (tensor,) = message.values()
    return edited(message, index, [int(tensor[index]) ^ 1])


def malformed(message):
    ((name, tensor),) = message.items()
    wrong = [tensor[:-1], tensor[:0], torch.cat([tensor, tensor[:1]]), tensor.to(torch.int16), tensor[None]]
    return [{}, {"other": tensor}, {name: tensor, "other": tensor}, *({name: x} for x in wrong)]


# The sum


@pytest.mark.parametrize("phases", list(itertools.product(range(5), repeat=2)))
def test_two_of_eight_may_drop_at_any_phases(phases):
    for pair in [(0, 7), (3, 4)]:
        assert Round(drops={IDS[place]: phase for place, phase in zip(pair, phases, strict=True)}).finishes_exactly()


@settings(quick, max_examples=25)
@given(st.data())
def test_any_cohort_sums_exactly(data):
    ids = sorted(data.draw(st.sets(st.integers(0, 2**32), min_size=2, max_size=11)))
    quorum = data.draw(st.integers(2, len(ids)))
    drops = data.draw(st.dictionaries(st.sampled_from(ids), st.integers(0, 3), max_size=len(ids) - quorum))
    cells, bits = data.draw(st.integers(1, 70)), data.draw(st.integers(16, 24))
    assert Round(ids, quorum, cells, bits, drops, carry=stored).finishes_exactly()


@pytest.mark.parametrize("phases", list(itertools.combinations_with_replacement(range(3), 3)))
def test_three_dropping_abandon_the_round_before_any_unmasking(phases):
    round = Round(drops=dict(zip(IDS[2:5], phases, strict=True)))
    with pytest.raises(Abandoned, match=r"only 5 of 8 .* quorum of 6"):
        round.run()
    assert max(phase for phase, _ in round.asked) == max(phases) and not round.summer.awaited
    for call in (round.summer.advance, lambda: round.summer.request(IDS[0])):
        with pytest.raises(FedsketchError, match="over"):
            call()


def test_too_few_unmasking_shares_abandon_the_round():
    with pytest.raises(Abandoned, match="unmask"):
        Round(drops=dict.fromkeys(IDS[:3], Phase.UNMASK)).run()


@pytest.mark.parametrize("owner", [2, 3], ids=["survivor", "dropped"])
def test_a_wrong_share_abandons_the_round(owner):
    round = reaching(Phase.UNMASK, drops={IDS[3]: Phase.MASKED})
    round.summer.receive(IDS[0], flipped(round.answer(IDS[0]), owner * sharing.SEED))
    with pytest.raises(Abandoned, match=f"client {IDS[owner]}'s seed"):
        round.run()


@pytest.mark.parametrize("members", [2, 8, 9])
def test_the_bytes_are_as_stated_and_values_are_computed_once(members):
    round = Round(range(members), members, carry=stored)
    assert round.finishes_exactly()
    up, down = 64 * members + 48, 112 * members - 48 + 3 * math.ceil(members / 8)  # docs/secure-sum.md
    for client in range(members):
        assert sum(size(round.sent[phase, client]) for phase in range(4)) == up + math.ceil(37 * 19 / 8)
        assert sum(size(round.asked[phase, client]) for phase in range(4)) == down
    assert sorted(round.computed) == [(Phase.MASKED, client) for client in range(members)]


# What the server sees


def looks_uniform(words, bits):
    counts = [np.bincount(words >> shift & 255, minlength=256) for shift in (0, 8, bits - 8)]
    return min(stats.chisquare(count).pvalue for count in counts) > 1e-9


def uploads(**options):
    round = Round(cells=4096, **options)
    round.values = {client: torch.arange(4096) % 300 for client in round.values}
    round.run(Phase.UNMASK)
    payloads = [messages.read(Phase.MASKED, round.sent[Phase.MASKED, client]) for client in IDS]
    return round, [packing.unpack(payload, 4096, 19) for payload in payloads]


def test_uploads_look_uniform_and_are_fresh_even_under_the_same_terms():
    (round, first), (_, second) = uploads(), uploads()
    assert not looks_uniform(round.values[0].numpy(), 19)
    for words in [*first, sum(first), first[0] - first[1], first[0] - second[0]]:
        assert looks_uniform(words, 19)


def test_pair_masks_hide_all_but_the_total_once_own_masks_are_removed():
    round, masked = uploads()
    seeds = sharing.combine({place: messages.read(Phase.UNMASK, round.answer(IDS[place])) for place in range(6)})
    bare = [words - keys.own_mask(round.terms, seeds[place], place) for place, words in enumerate(masked)]
    assert all(looks_uniform(words, 19) for words in [*bare, sum(bare[1:]), sum(bare[:4])])
    assert not looks_uniform(sum(bare), 19)


def test_a_member_opens_one_seed_of_each_peer_and_then_forgets():
    round = reaching(Phase.MASKED, drops={IDS[1]: Phase.MASKED})
    held = [{name: messages.to_bytes(x) for name, x in round.states[client].items()} for client in IDS]
    assert round.finishes_exactly()
    shares = {place: messages.read(Phase.UNMASK, round.sent[Phase.UNMASK, IDS[place]]) for place in range(2, 8)}
    assert sharing.combine(shares) == [held[place]["pair_seed" if place == 1 else "own_seed"] for place in range(8)]
    assert set(round.states[IDS[0]]) == {"owner", "phase"}
    round.refuses(IDS[0], messages.write(Phase.UNMASK, bytes([0b11111011])), "only once")
    round.refuses(IDS[0], {}, "only once")


def test_a_seed_needs_a_quorum_of_shares():
    seed = sharing.new_seed()
    shares = sharing.split(seed, 4, 6)
    for count in (3, 4):
        for places in itertools.combinations(range(6), count):
            assert (sharing.combine({place: shares[place] for place in places}) == [seed]) == (count == 4)
    assert not set(shares) & set(sharing.split(seed, 4, 6))


def test_shares_that_release_0_1_0_made_give_their_seed():
    shares = {4: "58b63ab6d6bf704959b2ba67ad219778", 0: "4b8e6d481a25247836a83010ef5538fa"}
    shares[2] = "c78be7a064a039de32c4c561f76643dc"
    assert sharing.combine({place: bytes.fromhex(share) for place, share in shares.items()}) == [bytes(range(16))]


def test_shares_are_the_values_of_a_polynomial_with_new_coefficients_for_each_seed(monkeypatch):
    prime, draws = 2**128 - 159, iter([3, 2**127, 5, 7])
    monkeypatch.setattr(sharing.secrets, "randbelow", lambda limit: next(draws) if limit == prime else None)
    rows = sharing.split((11).to_bytes(16, "little") * 2, 3, 4)
    for x, row in enumerate(rows, 1):
        found = [int.from_bytes(row[:16], "little"), int.from_bytes(row[16:], "little")]
        assert found == [(3 * x**2 + 2**127 * x + 11) % prime, 5 * x**2 + 7 * x + 11]


# Guards


@pytest.mark.parametrize("phase", [Phase.SHARES, Phase.MASKED, Phase.UNMASK])
def test_a_member_refuses_bad_requests_and_loses_nothing(phase):
    round = reaching(phase, drops={IDS[7]: Phase.KEYS} if phase > Phase.SHARES else {})
    request = round.summer.request(IDS[0])
    for bad in [*malformed(request), round.asked[phase - 1, IDS[0]]]:
        round.refuses(IDS[0], bad, "expected")
    round.refuses(IDS[0], edited(request, 0, [0b00011111]), "below the quorum")
    round.refuses(IDS[0], edited(request, 0, [0b01111110]), "lists it as dropped")
    if phase > Phase.SHARES:
        round.refuses(IDS[0], edited(request, 0, [0b11111111]), "has dropped out")
    assert round.finishes_exactly()


def test_a_member_refuses_bad_keys_and_shares():
    round = reaching(Phase.SHARES)
    request = round.summer.request(IDS[0])
    round.refuses(IDS[0], flipped(request, 1), "other keys")
    round.refuses(IDS[0], edited(request, 65, request["shares"][1:33].tolist()), "twice")
    round.refuses(IDS[0], edited(request, 65, bytes(32)), "low order")
    round.run(Phase.MASKED)
    request = round.summer.request(IDS[0])
    reflected = edited(request, 1, round.sent[Phase.SHARES, IDS[0]]["shares"].tolist())
    for bad in (flipped(request, 9), round.summer.request(IDS[1]), reflected):
        round.refuses(IDS[0], bad, "damaged")
    assert round.finishes_exactly()


def test_a_member_refuses_a_late_start_a_foreign_state_and_bad_values():
    round = reaching(Phase.MASKED)
    request, state = round.summer.request(IDS[0]), round.states[IDS[0]]
    Round().refuses(IDS[0], request, "empty request")
    for terms, client in [(round.terms, IDS[1]), (Round(context=b"run 1, round 2").terms, IDS[0])]:
        with pytest.raises(FedsketchError, match="belongs to another"):
            Member(terms, client, state).respond(request, None)
    for values in (torch.zeros(37), torch.zeros(36, dtype=torch.int64)):
        with pytest.raises(FedsketchError, match="37 int64s"):
            Member(round.terms, IDS[0], state).respond(request, values.clone)
    assert round.finishes_exactly()


def test_members_in_different_rounds_cannot_read_each_other():
    round, other = Round(), Round(context=b"run 1, round 2")
    for _ in range(2):
        for client in IDS:
            side = other if client == IDS[0] else round
            round.summer.receive(client, side.answer(client, round.summer.request(client)))
        round.summer.advance()
    round.refuses(IDS[1], None, "another client or round")


@pytest.mark.parametrize("phase", range(4))
def test_the_summer_refuses_bad_replies_and_loses_nothing(phase):
    round = reaching(phase, drops={IDS[7]: Phase.KEYS})
    summer, reply = round.summer, round.answer(IDS[0])
    assert size(reply) == summer.largest_reply
    cases = [(IDS[0], bad, "expected") for bad in malformed(reply)] + [(1, reply, "not a member")]
    if phase:
        cases += [(IDS[7], reply, "dropped out"), (IDS[0], round.sent[phase - 1, IDS[0]], "expected")]
    else:
        cases += [(IDS[0], edited(reply, start, bytes(32)), "low order") for start in (0, 32)]
    for client, bad, reason in cases:
        with pytest.raises(FedsketchError, match=reason):
            summer.receive(client, bad)
    assert IDS[0] in summer.awaited
    summer.receive(IDS[0], reply)
    assert IDS[0] not in summer.awaited
    with pytest.raises(FedsketchError, match="already answered"):
        summer.receive(IDS[0], reply)
    if not phase:
        with pytest.raises(FedsketchError, match="already in use"):
            summer.receive(IDS[1], reply)
    assert round.finishes_exactly()


def test_the_default_quorum_is_sound_for_every_cohort():
    for members in range(2, MOST_MEMBERS + 1):
        assert require_sound(members, math.ceil(3 * members / 4), 1) is None


@pytest.mark.parametrize(
    "setting, advice",
    [
        ((1, 1, 1), "--noise worker"),
        ((MOST_MEMBERS + 1, MOST_MEMBERS, 1), f"at most {MOST_MEMBERS}"),
        ((8, 9, 1), "use --quorum 1"),
        ((8, 3, 3), "use --quorum 0.5"),
        ((8, 6, 0), "use --colluders 1"),
        ((8, 8, 8), "use --colluders 7"),
    ],
)
def test_unsound_settings_are_refused_with_a_sound_one(setting, advice):
    with pytest.raises(FedsketchError, match=advice):
        require_sound(*setting)


@pytest.mark.parametrize(
    "change",
    [{"members": ids} for ids in [(), (2, 1), (1, 1), (-1, 1), (1, 2**32 + 1)]]
    + [{"quorum": 1}, {"cells": 0}, {"cells": MOST_CELLS + 1}, {"bits": 15}, {"bits": 25}],
)
def test_bad_terms_are_refused(change):
    with pytest.raises(FedsketchError):
        SumTerms(**{"members": (1, 2), "quorum": 2, "cells": 1, "bits": 16, "context": b""} | change)
