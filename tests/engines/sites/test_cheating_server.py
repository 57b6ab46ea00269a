"""Whatever the server says, the only masks that cancel are those of a whole cohort, with all its shares of noise."""

import dataclasses
import json
import struct
import tomllib
import types

import pytest
import tomli_w
import torch

from fedsketch.engines.local import LocalLink
from fedsketch.errors import FedsketchError
from fedsketch.federation import roster, sessions, wire
from fedsketch.federation.clients import hello
from fedsketch.federation.hub import Hub
from fedsketch.federation.wire import Kind, Message
from fedsketch.privacy.secure_sum import signed
from fedsketch.privacy.secure_sum.signed import Keyring, Session
from tests.engines.sites.cheating import Cheat, refusal_in
from tests.wiring import start_with


@pytest.fixture
def idle(tmp_path, monkeypatch):
    return Cheat(tmp_path, monkeypatch)


@pytest.fixture
def cheat(idle):
    idle.plan()
    idle.greet()
    return idle


def forged(cheat, client, signer):
    """A key for `client` in this run, whose secret half the server has."""
    server = cheat.server
    keyring = Keyring(cheat.roster.keyring().public, {client: roster.Identity(signer).signing_key})
    return Session(keyring, sessions.digest_of_run(server.setup.text, server.run.id, server._files), client).signed_key


def changed(server, settings=(), **plan):
    setup = json.loads(server.setup.text)
    setup["settings"].update(settings)
    setup["plan"].update(plan)
    return start_with(server, json.dumps(setup))


def test_an_honest_sum_opens_only_as_a_whole_and_has_the_accounted_noise_without_a_colluders_share(cheat, monkeypatch):
    clean, released, mechanism = [], [], type(cheat.server.setup.plan.mechanism)
    real = mechanism.add_local_noise

    def watched(self, bounded, *args):
        clean.append(bounded.values.clone())
        released.append(real(self, bounded, *args))
        return released[-1]

    monkeypatch.setattr(mechanism, "add_local_noise", watched)
    total = cheat.play(0).total.parts["table"]
    assert cheat.opened() == [[0, 1, 2, 3]]
    noise = total - released[3] - sum(clean[:3])
    ratio, error = float(noise.std()) / cheat.server.setup.plan.stages[0].noise_multiplier, (2 * len(noise)) ** -0.5
    assert abs(ratio - 1) < 5 * error < 1 - 0.75**0.5  # shares that allowed for no colluder would fail


@pytest.mark.parametrize("signer", ["hub", "site03"])
def test_a_swapped_key_is_refused_even_if_a_colluder_signs_it(cheat, signer):
    keys = cheat.keys | {1: forged(cheat, 1, cheat.group.folder / signer)}
    assert "not signed by it" in refusal_in(cheat.tell(0, cheat.ask(keys)))
    assert "another key for this client" in refusal_in(cheat.tell(1, cheat.ask(keys)))
    assert not cheat.masks and not cheat.charges(0)


def test_a_key_from_another_run_or_another_place_is_refused(cheat):
    earlier = cheat.keys
    cheat.plan()
    cheat.greet()
    assert "not signed by it" in refusal_in(cheat.tell(0, cheat.ask(cheat.keys | {1: earlier[1]})))
    assert "not signed by it" in refusal_in(cheat.tell(1, cheat.ask(cheat.keys | {2: cheat.keys[3]})))
    assert not cheat.masks


def test_a_replayed_key_of_the_same_run_opens_nothing(cheat):
    old = dict(cheat.keys)
    cheat.restart(1)
    cheat.greet(1)
    for number in cheat.everyone:
        cheat.tell(number, cheat.ask(cheat.keys if number == 1 else old))
    assert len(cheat.masks) == 4 and not cheat.opened()


@pytest.mark.parametrize("invented", [-1, 4])
def test_an_invented_member_is_refused(cheat, invented):
    keys = cheat.only(0, 1) | {invented: forged(cheat, invented, cheat.group.folder / "hub")}
    assert "not signed by it" in refusal_in(cheat.tell(0, cheat.ask(keys))) and not cheat.masks


def test_a_cohort_below_the_quorum_is_refused_however_it_is_padded(cheat):
    assert "below the quorum" in refusal_in(cheat.tell(0, cheat.ask(cheat.only(0, 3))))
    twice = {
        "members": torch.tensor([1, 3, 3], dtype=torch.int32),
        "keys": wire.pack_bytes(cheat.keys[1] + 2 * cheat.keys[3]),
    }
    assert "below the quorum" in refusal_in(cheat.tell(1, cheat.ask(**twice))) and not cheat.masks


def _show_different_calls(cheat):
    for number in cheat.everyone:
        cheat.tell(number, cheat.ask(next_round=torch.tensor([number % 2])))


def test_sites_that_are_shown_different_cohorts_open_nothing(cheat):
    for number, cohort in enumerate([(0, 1, 2), (0, 1, 2), (0, 1, 2, 3), (0, 1, 2, 3)]):
        cheat.tell(number, cheat.ask(cheat.only(*cohort)))
    assert len(cheat.masks) == 4 and not cheat.opened()


def test_sites_that_are_shown_different_calls_open_nothing(cheat):
    _show_different_calls(cheat)
    assert len(cheat.masks) == 4 and not cheat.opened()


def test_control_masks_that_ignore_the_call_would_open(cheat, monkeypatch):
    monkeypatch.setattr(sessions, "digest_of", lambda *_: signed.digest_of(b"the same"))
    _show_different_calls(cheat)
    assert cheat.opened()


def test_a_withheld_upload_is_never_unmasked(cheat):
    for number in (0, 1, 2):
        cheat.tell(number, cheat.ask())
    assert not cheat.tell(0, Message(Kind.SECURE, cheat.ask().round, {}, 0, 0, 3))
    assert len(cheat.masks) == 3 and not cheat.opened()


@pytest.mark.parametrize("restarts", [False, True])
def test_no_stage_and_no_round_is_answered_twice(cheat, restarts):
    def asked_again(stage, start):
        if restarts:
            cheat.restart(0)
        cheat.keys |= sessions.keys_in(cheat.tell(0, start)[0].tensors)
        return refusal_in(
            cheat.tell(
                0, dataclasses.replace(asks[stage], tensors=asks[stage].tensors | sessions.as_tensors(cheat.keys))
            )
        )

    asks, starts = {}, {}
    for stage in (0, 1, 2, None):
        asks[stage], starts[stage] = cheat.ask(stage=stage), cheat.server.start()
        cheat.play(stage)
    assert "no stage twice" in asked_again(0, starts[0])
    assert "no round twice" in asked_again(None, starts[None])
    assert cheat.charges(0) == 4 and len(cheat.masks) == 16


def test_a_stage_is_repeated_only_for_rounds_that_cost_as_much(cheat):
    plan, answers = cheat.server.setup.plan, 0
    for next_round in range(2 * plan.rounds):
        cheat.greet(0)
        answers += not refusal_in(cheat.tell(0, cheat.ask(next_round=torch.tensor([next_round]))))
    assert 1 < answers == cheat.charges(0) == len({x.tobytes() for _, x in cheat.masks})
    assert (answers - 1) / plan.stages[0].noise_multiplier ** 2 <= plan.rounds / plan.noise_multiplier**2


@pytest.mark.parametrize(
    ("policy", "job", "words"),
    [
        ({"epsilon": 2.0}, {}, "this site accepts 2"),
        ({"epsilon": 2.0}, {"epsilon": 1.9, "delta": 0.01}, "at delta 1e-05"),
        ({}, {"delta": 0.01, "epsilon": 1}, "no delta above"),
        ({"epsilon": 3.0, "person_column": "id"}, {"unit": "person", "person_column": "id"}, "for each example"),
        ({}, {"noise": "server"}, "trusted to follow the protocol"),
        ({}, {"noise": "shared", "secure_sum": "bonawitz"}, "trusted to follow the protocol"),
        ({}, {"privacy": False, "epsilon": None, "noise": None}, "only in private runs"),
        ({}, {"repeatable_noise": True}, "only in private runs"),
        ({"trust": "nobody"}, {}, "needs a secure sum"),
        ({"smallest_cohort": 4}, {}, "this site needs 4"),
        ({"colluders": 2}, {}, "this site for 2"),
        ({"unit": "person"}, {}, "protects each person"),
        ({"tasks": ["images"]}, {}, "does not accept task csv"),
        ({"models": ["linear"]}, {}, "does not accept model additive"),
        ({"columns": ["age", "ill"]}, {}, "does not offer the column 'weight'"),
    ],
)
def test_a_run_beyond_the_policy_is_refused_before_anyone_is_asked(idle, policy, job, words):
    idle.set_policy(0, **policy)
    assert words in refusal_in(idle.tell(0, idle.plan(**job).start()))
    assert [reply.kind for reply in idle.tell(0, idle.ask())] == [Kind.LOST]
    assert not (idle.proposals or idle.charges(0))


@pytest.mark.parametrize("setting", ["task", "method", "optimizer", "partition"])
def test_code_that_the_site_does_not_name_is_not_imported(idle, tmp_path, monkeypatch, setting):
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    assert "does not accept" in refusal_in(idle.tell(0, changed(idle.plan(), {setting: "planted:Thing"})))
    assert not (tmp_path / "imported").exists()


def test_the_site_works_out_epsilon_from_the_noise_and_not_from_the_servers_word(idle):
    server = idle.plan()
    assert "this site accepts 8" in refusal_in(idle.tell(0, changed(server, noise_multiplier=1.0)))


def test_an_evaluation_of_the_servers_own_design_is_refused(idle):
    stages = json.loads(idle.plan().setup.text)["plan"]["stages"]
    stages[-1]["outputs"] = json.dumps(["loss"] * 1000)
    assert "does not score what" in refusal_in(idle.tell(0, changed(idle.server, stages=stages)))


def test_whether_a_site_takes_part_does_not_depend_on_its_labels(idle):
    for job in ({"classes": "no,maybe"}, {"label": "age", "classes": "50,51"}, {"classes": None}):
        assert refusal_in(idle.tell(0, idle.plan(**job).start())) is None


def test_runs_are_refused_once_the_ledger_is_full_and_one_may_take_its_whole_limit(tmp_path, monkeypatch):
    cheat = Cheat(tmp_path, monkeypatch, limit=3)
    plan = cheat.plan().setup.plan
    cheat.greet()
    for stage in (0, 1, 2, *[None] * plan.rounds, *range(3, len(plan.stages))):
        assert cheat.play(stage).total
    assert "from epsilon 0 to 3, of a limit of 3" in cheat.proposals[0]
    assert refusal_in(cheat.tell(0, cheat.plan(epsilon=0.1).start()))


def test_a_run_keeps_its_terms_but_for_its_learning_rate(cheat):
    cheat.play(0)
    assert refusal_in(cheat.tell(0, changed(cheat.server, {"lr": 0.01}))) is None
    assert "another plan" in refusal_in(cheat.tell(0, changed(cheat.server, {"seed": 7})))
    assert "another plan" in refusal_in(cheat.tell(0, changed(cheat.server, rounds=99)))


def test_a_site_counts_what_it_has_answered_and_answers_nothing_after_storing_its_epsilon(cheat):
    for stage in (0, 1, 2, None, None):
        cheat.play(stage)
    server = cheat.server
    cheat.tell(0, Message(Kind.FINISH, 0, {}, tag=server.replica.version))
    stored = json.loads((cheat.folder(0) / "runs" / server.run.id / "summary.json").read_text())
    assert stored["epsilon"] == server.setup.plan.epsilon(2)
    cheat.restart(0)
    cheat.greet(0)
    assert "answers no more" in refusal_in(cheat.tell(0, cheat.ask(stage=None))) and cheat.charges(0) == 5


def test_a_declined_run_spends_nothing(idle):
    idle.restart(0, accepts=False)
    assert "declined" in refusal_in(idle.tell(0, idle.plan().start()))
    assert [reply.kind for reply in idle.tell(0, idle.ask())] == [Kind.LOST] and not idle.charges(0)
    assert all(
        words in idle.proposals[0] for words in ("'ill' ('no', 'yes')", "'age', 'weight'", "epsilon 3 at delta 1e-05")
    )


def test_the_same_bytes_under_another_type_are_no_new_call(cheat):
    five = torch.tensor([5], dtype=torch.int64)
    assert "no whole number" in refusal_in(cheat.tell(0, cheat.ask(next_round=five.view(torch.float64))))
    own = cheat.sites[1]._run._clients._sessions
    masks = [own.masks_for(cheat.ask(other=x))(1, 8).tobytes() for x in (five, five.view(torch.float64), five[None])]
    assert len(set(masks)) == 3
    with pytest.raises(FedsketchError, match="no mask twice"):
        own.masks_for(cheat.ask(other=five))(1, 8)


@pytest.mark.parametrize("name", ["accepted.json", "summary.json", "settings.toml"])
def test_the_server_cannot_plant_a_file_at_a_site(idle, name):
    start = wire.decode(idle.plan().start())
    start.tensors[f"file.{name}"] = wire.pack_bytes(b"{}")
    assert "not those of this task" in refusal_in(idle.tell(0, start)) and not (idle.folder(0) / "runs").exists()


def test_a_table_is_not_read_as_a_text(idle):
    assert "holds tables" in refusal_in(idle.tell(0, changed(idle.plan(), {"task": "text", **_NO_COLUMNS})))


_NO_COLUMNS = dict.fromkeys(("label", "classes", "columns", "model"))


def test_the_proposal_shows_the_whole_cost_however_much_the_server_says_is_over(idle):
    server = idle.plan()
    idle.tell(0, server.start())
    server.replica.round = server.setup.plan.rounds
    idle.tell(1, server.start())
    assert idle.proposals[0] == idle.proposals[1] and "from epsilon 0 to 3.0" in idle.proposals[1]


def test_the_proposal_names_the_columns_as_the_site_does(idle):
    start = wire.decode(idle.plan().start())
    header = tomllib.loads(wire.unpack_bytes(start.tensors["file.columns.toml"]).decode())
    header |= {"inputs": ["weight", "\nAGE"], "classes": ["yes", "x\nweight (light"]}
    start.tensors["file.columns.toml"] = wire.pack_bytes(tomli_w.dumps(header).encode())
    assert refusal_in(idle.tell(0, start)) is None
    assert "'ill' ('yes', 'x\\nweight (light')" in idle.proposals[0] and "'weight', 'age'" in idle.proposals[0]
    assert "different labels" in refusal_in(idle.tell(1, changed(idle.server, {"label": "age"})))


@pytest.mark.parametrize("shape", [[0, 2**63], [10**9, 0], [2**15, 2**15, 0]])
def test_an_empty_tensor_of_a_vast_shape_is_a_damaged_message(shape):
    form = json.dumps({"held": {"dtype": "I64", "shape": shape, "data_offsets": [0, 0]}}).encode()
    with pytest.raises(FedsketchError, match="damaged"):
        wire.decode(Message(Kind.HELLO, 0, {}).encode() + struct.pack("<Q", len(form)) + form)


def test_the_server_turns_away_a_site_whose_key_the_others_would_refuse(cheat):
    server, keyring = cheat.server, cheat.roster.keyring(roster.Identity(cheat.folder(0)))
    run = sessions.digest_of_run(server.setup.text, server.run.id, server._files)
    key = bytes(32) + keyring.private[0].sign(keyring.statement(run, 0, bytes(32)))
    with pytest.raises(FedsketchError, match="low order"):
        server.signed_keys(sessions.as_tensors({0: key}), range(1))


def test_a_sites_records_say_what_ran_and_not_what_the_server_called_it(idle):
    server = idle.plan()
    idle.tell(0, changed(server, {"epsilon": 0.1, "ignore": "weight", "columns": "age", "test-data": "/etc/passwd"}))
    idle.tell(0, Message(Kind.FINISH, 0, {}, tag=0))
    own = idle.folder(0) / "runs" / server.run.id
    summary = json.loads((own / "summary.json").read_text())
    assert summary["settings"]["columns"] == "age,weight" and not {"epsilon", "ignore"} & summary["settings"].keys()
    assert summary["not_private"] == ["own-scores.json"] and "passwd" not in (own / "settings.toml").read_text()
    stages = json.loads(server.setup.text)["plan"]["stages"]
    stages[-1]["name"] = "certified anonymous"
    assert "not the evaluation" in refusal_in(idle.tell(1, changed(server, stages=stages)))


def test_the_proposal_counts_every_turn_of_a_sampled_site(idle):
    job = dict.fromkeys(("label", "classes")) | {"task": "digits", "unit": "client", "noise": "worker", "rounds": 12}
    plan = idle.plan(**job, clients_per_round=2, cohorts="sampled", epsilon=2).setup.plan
    idle.greet(0)
    assert float(idle.proposals[0].rpartition(" to ")[2].partition(",")[0]) > 2 * plan.epsilon()


def test_a_site_with_a_blank_refusal_bars_no_other(idle):
    blank = wire.decode(hello(range(3, 0, 4), refusal=" "))
    blank.tensors["real"] = torch.tensor([False])
    nodes = [types.SimpleNamespace(handle=lambda data: [blank.encode()])]
    nodes += [
        types.SimpleNamespace(handle=lambda data, n=n: [x.encode() for x in idle.tell(n, data)]) for n in range(3)
    ]
    hub = Hub(idle.plan(), LocalLink(nodes), timeout=0.1)
    hub.wait_for_quorum(everyone=True)
    assert hub.play_round(0).total.present == [0, 1, 2]


def test_a_vast_upload_does_not_stop_the_server_in_a_stage(idle):
    server = idle.plan(noise="worker")
    for stage in range(3):
        server.open_stage(stage)
        ask, cells = server.replica.ask(stage), server.replica.spec_of_stage(stage).cells
        for client in idle.everyone:
            vast = {"table": torch.full((cells,), 3e38, dtype=torch.float64)}
            server.receive(Message(Kind.UPLOAD, ask.round, vast, client, ask.tag).encode(), idle.everyone)
        assert server.close_exchange(4).total
