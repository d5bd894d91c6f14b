"""A process without the key. Each line of its input is the number and the claim of a generation on loopback.

It spoils the store of that generation, and answers with the names that it has found there.
"""

import itertools
import json
import sys
from datetime import timedelta

from torch.distributed import TCPStore

from components.rendezvous.messages import Invitation, Roster, Verdict
from components.rendezvous.signing import Key, SignedStore

seen = set()


def spoil(number, invitation):
    store = TCPStore("127.0.0.1", invitation.port, timeout=timedelta(seconds=60), wait_for_workers=False)
    found = {name: store.get(name) for name in store.list_keys()}
    seen.update(found.values())
    # Its node is a real one, and so would answer a probe.
    member = invitation.coordinator.replace(id="intruder", since=0)
    forged = {
        "joined": member.encode(),
        "waiting": member.encode(),
        "roster": Roster(members=(member, *invitation.expected)).encode(),
        "verdict": Verdict(cause="lost").encode(),
        **{f"group/0/{rank}": b"\xff" * 64 for rank in range(3)},
    }
    guess = Key(b"0" * 64).derive(f"generation {number} {invitation.coordinator.id}")
    for name, value in forged.items():
        store.set(name, value + b"\n")
        SignedStore(store, guess, {}).append(name, value)
    unsigned = b"\n".join(prefix + value for value in forged.values() for prefix in (b"", b"0" * 64))
    for name, how in zip(sorted(found), itertools.cycle(("overwrite", "delete", "append"))):
        replayed = b"".join(value for value in seen if how == "append" or value != found[name])
        if how == "delete":
            store.delete_key(name)
        else:
            (store.set if how == "overwrite" else store.append)(name, unsigned + replayed + b"\xff{")
    return sorted(found)


if __name__ == "__main__":
    for line in sys.stdin:
        number, _, invitation = line.partition(" ")
        print(json.dumps(spoil(int(number), Invitation.model_validate_json(invitation))), flush=True)
