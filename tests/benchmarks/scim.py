"""What SCIM's common requests cost in a large directory and in one a tenth its size, over real HTTP.

Then a whole group is pushed at once, while another client times answers from the same event loop.
With --postgres, both gateways run on PostgreSQL.
"""

import contextlib
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from tests.accounts.scim.provider import PATCH, TOKEN, listed, op, scim_block
from tests.support.real import postgres_server
from tests.support.serve import serving

SIZES = [(2_000, 500), (20_000, 5_000)]
ROUNDS = 100
PUSHED = 2_000


def seed(users, members):
    """Runs in a process of its own. It writes the rows directly, since 20,000 requests take minutes."""
    import django

    django.setup()
    from django.db import connection, transaction

    from accounts.models import RoleBinding, Team, User
    from accounts.scim import reconcile, search_terms
    from accounts.scim.models import Membership, Resource, Term
    from llmflow.core import config

    with transaction.atomic():
        people = User.objects.bulk_create(User(name=name_of(number)) for number in range(users))
        rows = Resource.objects.bulk_create(
            Resource(scim_id=id_of(n), kind="User", folded_name=person.name, document=user(n), person=person)
            for n, person in enumerate(people)
        )
        Term.objects.bulk_create(
            (term for row in rows for term in search_terms.terms_of(row)), batch_size=2000
        )
        lab = Resource.objects.create(
            scim_id=id_of(users), kind="Group", folded_name="lab nlp", document={"displayName": "Lab NLP"}
        )
        Membership.objects.bulk_create(Membership(group=lab, member=row) for row in rows[:members])
        team = Team.objects.get(name="nlp")
        RoleBinding.objects.bulk_create(
            RoleBinding(user=person, role="member", team=team, source="scim") for person in people[:members]
        )
    if connection.vendor == "postgresql":
        # Autovacuum would have done this while a real directory filled.
        connection.cursor().execute("ANALYZE")
    started = time.perf_counter()
    reconcile.reconcile_all(config.current())
    print(f"{users} users: reconciling at start-up takes {(time.perf_counter() - started) * 1000:.0f} ms")


def name_of(number):
    return f"user{number}@north.example"


def id_of(number):
    return f"00000000-0000-4000-8000-{number:012}"


def user(number):
    emails = [{"type": "work", "value": name_of(number)}]
    return {"userName": name_of(number), "externalId": f"e{number}", "active": True, "emails": emails}


@contextlib.contextmanager
def directory(folder, users, members, postgres):
    # The requests that time the event loop have no key, and must not lock the provider out.
    parts = ["auth_failures_per_minute = 0", scim_block(folder)]
    if postgres:
        (folder / "dsn").write_text(postgres.new_database())
        parts.append('store {\nkind = "postgres"\ndsn_file = "dsn"\n}')
    with serving(folder, *parts) as gateway:
        environment = {"LLMFLOW_CONFIG": gateway.config_path, "DJANGO_SETTINGS_MODULE": "llmflow.settings"}
        program = f"from tests.benchmarks.scim import seed; seed({users}, {members})"
        subprocess.run([sys.executable, "-c", program], env=environment, check=True, timeout=300)
        headers = {"authorization": f"Bearer {TOKEN}"}
        with httpx.Client(
            base_url=f"{gateway.url}/scim/v2", headers=headers, trust_env=False, timeout=300
        ) as client:
            yield client


def one_round(client, users, members, rng):
    """Yields the name of each request after making it."""
    number, lab = rng.randrange(members, users), f"Groups/{id_of(users)}"

    def find(path, text, **parameters):
        assert client.get(path, params={"filter": text, **parameters}).json()["totalResults"] == 1

    def patch(operation):
        client.patch(lab, json={"schemas": [PATCH], "Operations": [operation]}).raise_for_status()

    find("Users", f'userName eq "{name_of(number)}"')
    yield "find a user by userName"
    find("Users", f'externalId eq "e{number}"')
    yield "find a user by externalId"
    find("Users", f'emails[type eq "work"].value eq "{name_of(number)}"')
    yield "find a user by work email"
    patch(op("add", "members", listed(id_of(number))))
    yield "add one member"
    find(
        "Groups",
        f'id eq "{id_of(users)}" and members[value eq "{id_of(number)}"]',
        excludedAttributes="members",
    )
    yield "check one membership"
    patch(op("remove", f'members[value eq "{id_of(number)}"]'))
    yield "remove one member"


def compare(clients):
    """The two directories take turns, so that both see the same noise."""
    rng, seconds = random.Random(1), {}
    for _ in range(ROUNDS):
        for client, size in zip(clients, SIZES, strict=True):
            started = time.perf_counter()
            for request in one_round(client, *size, rng):
                seconds.setdefault(request, {}).setdefault(size, []).append(time.perf_counter() - started)
                started = time.perf_counter()
    print(f"\n{'median, ms':28}{SIZES[0]!s:>15}{SIZES[1]!s:>15}{'ratio':>8}")
    for request, by_size in seconds.items():
        small, large = (statistics.median(by_size[size]) * 1000 for size in SIZES)
        print(f"{request:28}{small:15.1f}{large:15.1f}{large / small:8.2f}")


def loop_delays(url, is_over):
    """A request with no key is refused on the event loop, with no thread or query."""
    delays = []
    with httpx.Client(trust_env=False) as client:
        while not is_over():
            started = time.perf_counter()
            client.get(url)
            delays.append((time.perf_counter() - started) * 1000)
            time.sleep(0.01)
    cuts = statistics.quantiles(delays, n=100, method="inclusive")
    return f"p50 {cuts[49]:.1f} ms, p99 {cuts[98]:.1f} ms, longest {max(delays):.0f} ms"


def push(client):
    url, started = client.base_url.join("/v1/models"), time.perf_counter()
    print(f"\nThe event loop, idle: {loop_delays(url, lambda: time.perf_counter() > started + 2)}")
    body = {"displayName": "Lab NLP Leads", "members": listed(*map(id_of, range(PUSHED)))}
    with ThreadPoolExecutor(1) as provider:
        pushing = provider.submit(client.post, "Groups", json=body)
        print(f"While {PUSHED} people get a role: {loop_delays(url, pushing.done)}")
    print(f"That push took {pushing.result().raise_for_status().elapsed.total_seconds():.1f} s")


def main():
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        postgres = stack.enter_context(postgres_server()) if "--postgres" in sys.argv else None
        clients = [stack.enter_context(directory(folder / str(size[0]), *size, postgres)) for size in SIZES]
        compare(clients)
        push(clients[-1])


if __name__ == "__main__":
    main()
