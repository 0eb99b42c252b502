"""Turns a front end's caller into that of the person whom its request names.

Everyone's addresses and teams are kept in memory, so that nobody's first message waits for the database.
"""

import asyncio
from collections.abc import Callable

from cachetools import TTLCache
from django.utils.crypto import salted_hmac

from accounts.callers import Caller, FrontEnd, acting_for
from accounts.change_log import ChangeLog
from accounts.directory import Directory, PersonBarred, read_teams, read_user_ids
from llmflow.core.db.queries import DEADLINE_SECONDS, DatabaseUnavailable, run_query
from proxy.auth.database_outage import DatabaseOutage
from proxy.auth.named_people import Header, address_in
from proxy.errors import ApiError, KeyRefused, person_barred, unavailable

# For each team, the unknown people who have called within this time.
MAX_UNKNOWN_PEOPLE, UNKNOWN_SECONDS = 10_000, 24 * 3600
# With changes to more people than this, everyone is read again.
MAX_CHANGED_PEOPLE = 500
# The people whom one background query reads again. A request that needs a change read waits for one at most.
PAGE_SIZE = 250


class FrontEnds:
    def __init__(
        self, changes: ChangeLog, outage: DatabaseOutage, ttl: float, clock: Callable[[], float]
    ) -> None:
        self._changes, self._outage, self._ttl, self._clock = changes, outage, ttl, clock
        # None until a front end names someone.
        self._directory: Directory | None = None
        # How many changes there had been when it was last brought up to date, and when it was all read.
        self._changes_seen, self._read_at = 0, 0.0
        self._one_at_a_time = asyncio.Lock()
        self._unknown: dict[int, TTLCache[str, None]] = {}

    async def caller_for(self, key: Caller, front_end: FrontEnd, header: Header) -> Caller:
        try:
            if not (address := address_in(header, front_end)):
                return key
            caller = self._find(key, front_end, address)
            if self._may_be_outdated(caller):
                await self._catch_up()
                caller = self._find(key, front_end, address)
            if caller is None:
                raise person_barred()
            if caller.user_id is None:
                self._count_unknown(front_end, caller.pseudonym)
        except ApiError as error:
            raise KeyRefused(error, key) from None
        return caller

    async def refresh(self) -> None:
        """Reads what has changed and, every `key_cache_ttl`, what may have without its being announced."""
        if self._directory:
            await self._read_changes()
        if (directory := self._directory) and (began_at := self._clock()) - self._read_at >= self._ttl:
            await self._read_again(directory)
            self._read_at = began_at

    def forget(self) -> None:
        self._directory = None

    def _find(self, key: Caller, front_end: FrontEnd, address: str) -> Caller | None:
        """None for someone who is barred, and for everyone until the directory has been read."""
        if self._directory is None:
            return None
        try:
            place = self._directory.find(address, front_end)
        except PersonBarred:
            return None
        return acting_for(key, place, pseudonym_of(address))

    def _may_be_outdated(self, caller: Caller | None) -> bool:
        """A change to anyone may have given an address a holder, or barred the one that it has."""
        if caller and caller.user_id:
            return self._changes.touches(caller, since=self._changes_seen)
        return self._directory is None or self._changes.count != self._changes_seen

    async def _catch_up(self) -> None:
        if self._unread_people() == set() and not self._teams_have_changed():
            return
        if self._outage.is_on:
            raise _cannot_check()
        try:
            async with asyncio.timeout(DEADLINE_SECONDS):
                await self._read_changes()
        except (DatabaseUnavailable, TimeoutError) as error:
            self._outage.begin(error)
            raise _cannot_check() from None

    def _unread_people(self) -> set[int] | None:
        """Those who have changed since the directory was read. None is everyone."""
        changes = self._changes.since(self._changes_seen)
        if self._directory is None or changes is None:
            return None
        people = {int(change.name) for change in changes if change.kind == "user" and change.name}
        return people if len(people) <= MAX_CHANGED_PEOPLE else None

    async def _read_changes(self) -> None:
        async with self._one_at_a_time:
            changes_seen, people = self._changes.count, self._unread_people()
            if people is None or (directory := self._directory) is None:
                began_at = self._clock()
                self._directory, self._read_at = await run_query(Directory.read), began_at
            else:
                if self._teams_have_changed():
                    directory.teams = await run_query(read_teams)
                if people:
                    directory.update(people, await run_query(Directory.read_people, people))
            self._changes_seen = changes_seen

    async def _read_again(self, directory: Directory) -> None:
        async with self._one_at_a_time:
            directory.teams, everyone = await run_query(read_teams), await run_query(read_user_ids)
        for start in range(0, len(everyone), PAGE_SIZE):
            page = everyone[start : start + PAGE_SIZE]
            async with self._one_at_a_time:
                directory.update(page, await run_query(Directory.read_people, page))

    def _teams_have_changed(self) -> bool:
        return any(change.kind in ("org", "team") for change in self._changes.since(self._changes_seen) or ())

    def _count_unknown(self, front_end: FrontEnd, pseudonym: str) -> None:
        """Sharing one name among those past the bound would share their prompts' cache too."""
        if (recent := self._unknown.get(front_end.team.id)) is None:
            recent = TTLCache(MAX_UNKNOWN_PEOPLE, UNKNOWN_SECONDS, self._clock)
            self._unknown[front_end.team.id] = recent
        if pseudonym not in recent and len(recent) >= MAX_UNKNOWN_PEOPLE:
            message = (
                f"This team's front ends have served {MAX_UNKNOWN_PEOPLE:,} people without an account "
                "within a day, and take no more. Ask a team's admin to invite you."
            )
            raise ApiError(429, "too_many_users", message, retry_after=600)
        recent[pseudonym] = None


def pseudonym_of(address: str) -> str:
    """Keyed, or anyone who reads it could try out addresses."""
    return "unknown-" + salted_hmac("llmflow.pseudonym", address, algorithm="sha256").hexdigest()[:24]


def _cannot_check() -> ApiError:
    return unavailable("database_unavailable", "The gateway cannot look up the front end's user.")
