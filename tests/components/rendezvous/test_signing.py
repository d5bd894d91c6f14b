"""Only what a holder of the key has said counts."""

import contextlib
import json
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
from torch.distributed import HashStore
from torch.distributed.elastic.utils.store import barrier

from components.rendezvous.joining import Rendezvous
from components.rendezvous.messages import Invitation, Rules, Verdict
from components.rendezvous.network import LivenessServer, Network
from components.rendezvous.signing import Key, SignedStore, fetch_key
from components.rendezvous.transport import BackendStore
from components.worker import process_group
from tests.components.rendezvous import intruder
from tests.support.runs import PATIENCE, wait_until
from trainer.run.folder import DamagedRecord, RunFolder
from trainer.storage import open_storage

KEY = Key(b"1" * 64)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LAUNCHER_ADDRESS", "127.0.0.1")
    return RunFolder(open_storage(str(tmp_path)))


def test_all_who_race_for_a_submissions_key_get_one_and_no_other_submission_has_it(folder):
    with ThreadPoolExecutor(8) as pool:
        keys = pool.map(lambda number: fetch_key(folder, number), [1] * 8 + [0, 2])
        assert len({key.sign(b"") for key in keys}) == 3
    folder.storage.write("submissions/000001/key", b"")
    with pytest.raises(DamagedRecord, match="000001/key is damaged"):
        fetch_key(folder, 1)


def test_a_value_counts_once_and_only_under_its_own_name_and_generation():
    raw = HashStore()
    store, earlier = (SignedStore(raw, KEY.derive(f"generation {number}"), {}) for number in (2, 1))
    store.append("joined", b"a")
    (name,) = raw.list_keys()
    store.append("waiting", b"b")
    earlier.append("joined", b"c")
    raw.append(name, b"".join(map(raw.get, raw.list_keys())) + b"\xff")
    store.append("joined", b"d")
    assert store.read_all("joined") == [b"a", b"d"]

    raw.set(name, b"e")
    with pytest.raises(RuntimeError, match="forged"):
        store.get("joined", timedelta(milliseconds=10))
    store.restore()
    assert store.get("joined") == b"d"


def test_an_agent_answers_only_its_own_and_whatever_else_is_connected(folder):
    server = LivenessServer("node", 1, KEY)
    server.living, place = frozenset(["worker"]), ("127.0.0.1", server.node.pulse_port)
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection(place, PATIENCE)) for _ in range(300)]
        assert Network(PATIENCE, KEY).living(server.node) == {"worker"}
        assert idle[0].recv(100) == b"?"
    assert Network(0.2, Key(b"2" * 64)).living(server.node) is None


def test_a_recorded_answer_does_not_pass_for_the_next(folder):
    server = LivenessServer("node", 1, KEY)
    server.living, recorded = frozenset(["worker"]), []

    def relay_and_then_replay(listener):
        for _ in range(2):
            with listener.accept()[0] as caller:
                challenge = caller.recv(1024)
                with socket.create_connection(("127.0.0.1", server.node.pulse_port)) as agent:
                    agent.sendall(challenge)
                    recorded.append(agent.recv(1024))
                caller.sendall(recorded[0])

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay_and_then_replay, args=(listener,), daemon=True).start()
        node = server.node.replace(pulse_port=listener.getsockname()[1])
        assert Network(PATIENCE, KEY).living(node) == {"worker"}
        assert Network(0.2, KEY).living(node) is None


def member_of(folder, name, nodes):
    server = LivenessServer(name, 1, fetch_key(folder, 1))
    server.living, rules = frozenset([name]), Rules(nodes, nodes, heartbeat_timeout=1.0, join_window=PATIENCE)
    options = {"report": lambda *_: None, "storage_patience": 1.0}
    return Rendezvous(folder, 1, rules, member_id=name, node=server.node, **options)


@pytest.mark.services
def test_a_group_forms_although_its_sign_ins_and_addresses_are_spoilt_as_they_arrive(folder):
    def spoil_until(prefix):
        def spoilt():
            return any(name.startswith(prefix) for name in intruder.spoil(1, invitation))

        invitation = wait_until(lambda: folder.generation_claim(1, Invitation), "the claim")
        wait_until(spoilt, f"an entry {prefix}")

    def total(generation):
        group = process_group.connect(generation, torch.device("cpu"), PATIENCE)
        return group.sum([1 + group.rank])

    first, second = (member_of(folder, name, 2) for name in "ab")
    with ThreadPoolExecutor() as pool:
        joining = pool.submit(first.join)
        spoil_until("joined/")
        generations = [second.join(), joining.result()]
        assert [[member.id for member in one.roster.members] for one in generations] == [["a", "b"]] * 2

        connecting = pool.submit(total, generations[0])
        wait_until(lambda: any("group/" in name for name in generations[0]._written), "an address")
        spoil_until("group/")
        assert list(total(generations[1])) == list(connecting.result()) == [3]

    assert not any(one.ended.is_set() for one in generations)
    generations[1].propose(genuine := Verdict(cause="left"))
    assert all(one.ended.wait(PATIENCE) and one.verdict == genuine for one in generations)


def test_a_member_with_state_can_abandon_a_roster_that_does_not_close(folder):
    survivor, stuck = (member_of(folder, name, 2) for name in "ab")
    with ThreadPoolExecutor() as pool:
        generations = list(pool.map(Rendezvous.join, (survivor, stuck)))
    survivor.member = survivor.member.replace(since=1)
    generations[0].propose(Verdict(cause="lost"))
    assert survivor.join(giving_up=lambda: True, abandon=lambda: survivor.current.number == 2) is None
    assert survivor.current.number == 2 and survivor.current.roster is None
    survivor.current.end()


@pytest.mark.services
def test_an_intruder_neither_joins_nor_disturbs_a_run_and_a_real_newcomer_still_joins(make_run):
    run = make_run(held=True, steps=40, resources={"nodes": "1-3"}, recovery={"join_window": "60s"})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, "-m", intruder.__name__], **pipes) as process:

        def intrude():
            print(run.folder.latest_generation(), run.invitation().model_dump_json(), file=process.stdin)
            return {name.partition("/")[0] for name in json.loads(process.stdout.readline())}

        run.start()
        run.wait_for_workers(3)
        assert intrude() == {"joined", "roster", "group"}
        run.folder.latest_submission().request(nodes=2)
        pair = run.wait_for_workers(2)
        generation = run.folder.latest_generation()
        assert intrude() >= {"joined", "roster", "group"}
        assert intrude() >= {"verdict", "waiting"}  # Its own.
        assert run.wait_for_workers(2) == pair and run.folder.latest_generation() == generation

    run.folder.latest_submission().request(nodes=3)
    assert run.wait_for_workers(3) > pair
    run.finish()
    assert [event["cause"] for event in run.events("group")] == ["started", "left", "joined"]
    run.assert_ended_as_if_undisturbed()

    storage = run.folder.storage
    secret = storage.read("submissions/000001/key")
    assert [one.key for one in storage.list() if secret in storage.read(one.key)] == [
        "submissions/000001/key"
    ]
    assert secret.decode() not in run.output()


def test_torchruns_exit_barrier_works_through_a_signed_store():
    """torchrun only logs an error of it."""
    raw = HashStore()
    one, other = (BackendStore(lambda: SignedStore(raw, KEY, {}), "torchrun") for _ in range(2))
    with pytest.raises(RuntimeError):
        barrier(one, 2, "exit", barrier_timeout=0.01)
    barrier(other, 2, "exit", barrier_timeout=PATIENCE)
