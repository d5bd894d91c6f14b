"""Takes one member from generation to generation."""

from collections.abc import Callable
from functools import cached_property

from components.rendezvous.coordinator import Coordinator
from components.rendezvous.generation import Context, Generation
from components.rendezvous.messages import Invitation, Member, Rules
from components.rendezvous.network import Node
from components.rendezvous.signing import fetch_key
from components.rendezvous.transport import Transport
from trainer.errors import FatalError
from trainer.run.folder import RunFolder
from trainer.storage.parallel import parallel_map
from trainer.storage.retry import retry_for

_MOST_ASKED = 16


class Rendezvous:
    def __init__(
        self,
        run: RunFolder,
        submission: int,
        rules: Rules,
        *,
        member_id: str,
        node: Node,
        report: Callable[[str, str], None],
        storage_patience: float,
        transport: Transport | None = None,
    ) -> None:
        self._submission, self._patience = submission, storage_patience
        self._run, self._rules, self._transport, self._report = run, rules, transport, report
        self.member = Member(id=member_id, node=node)
        self._current: Generation | None = None
        """The last one that this member took part in or waited outside of."""

    @cached_property
    def context(self) -> Context:
        """Made on joining, where a wait for the storage is not taken for a hang."""
        key = fetch_key(self._run, self._submission)
        transport = self._transport or Transport(self._rules.probe_seconds, key)
        return Context(self._run, self._rules, self.member.node, transport, self._report, key)

    @property
    def current(self) -> Generation | None:
        return self._current

    def is_state_held(self, trained_in: int) -> bool:
        """Whether a living member has the run's state. `trained_in` is a generation that has reported it."""
        invitation = self._run.generation_claim(number := self._run.latest_generation(), Invitation)
        if not invitation or invitation.submission != self._submission:
            return False
        holders = [one for one in invitation.expected if one.since is not None or number == trained_in]
        nodes = list(dict.fromkeys(member.node for member in holders))[:_MOST_ASKED]
        answers = parallel_map(self.context.network.living, nodes, threads=_MOST_ASKED)
        return any(one.id in (living or ()) for living in answers for one in holders)

    def join(
        self, giving_up: Callable[[], bool] = lambda: False, *, abandon: Callable[[], bool] = lambda: False
    ) -> Generation | None:
        """Waits for the current generation's end, then for a seat in a later one.

        None if `giving_up` turns true while this member has no seat and no state that others may need.
        None if `abandon` does, whatever it has. Others may then count on it until its process ends.
        """
        while True:
            if current := self._current:
                while not current.ended.wait(0.05):
                    if abandon() or (giving_up() and (current.rank is None or current.unreachable)):
                        return None
                if self.member.since is not None and current.roster and current.rank is None:
                    # Or it could be rank 0 again, and would report on a group that it has missed.
                    self.member = self.member.replace(since=current.number + 1)
            current = retry_for(lambda: None if abandon() else self._next_generation(), self._patience)
            if current is None:
                return None
            self._current = current
            while not current.decided.wait(0.05):
                if current.given_up:
                    raise FatalError(current.given_up)
                is_of_no_use = self.member.since is None or current.unreachable or current.is_short
                if abandon() or (giving_up() and is_of_no_use):
                    return None
            if current.roster and current.rank is not None and not current.ended.is_set():
                self.context.last_size = len(current.roster.members)
                return current

    def _next_generation(self) -> Generation:
        run, over = self.context.run, self._current
        number = over.number if over else run.latest_generation()
        while True:
            invitation = None
            while later := run.generation_claim(number + 1, Invitation):
                number, invitation = number + 1, later
            if not over:
                invitation = invitation or run.generation_claim(number, Invitation)
            if invitation and invitation.submission > self._submission:
                raise FatalError("The run has been submitted again, so this submission is over.")
            if invitation and invitation.coordinator and invitation.submission == self._submission:
                return Generation(self.context, number, invitation, self.member)
            if claimed := self._claim(number + 1):
                return claimed

    def _claim(self, number: int) -> Generation | None:
        expected: dict[str, Member] = {}
        gone: tuple[str, ...] = ()
        if over := self._current:
            known = (*over.roster.members, *over.roster.spares) if over.roster else over.invitation.expected
            gone = tuple(member_id for member_id in over.verdict.gone if member_id != self.member.id)
            expected = {
                member.id: member for member in (*known, *over.verdict.joining) if member.id not in gone
            }
        with self.context.network.listen(self.member.node) as listener:
            invitation = Invitation(
                submission=self._submission,
                coordinator=self.member,
                port=listener.getsockname()[1],
                expected=tuple((expected | {self.member.id: self.member}).values()),
                barred=gone,
            )
            if not retry_for(lambda: self.context.run.claim_generation(number, invitation), self._patience):
                return None
            generation = Generation(self.context, number, invitation, self.member)
            Coordinator(generation, listener)
        return generation
