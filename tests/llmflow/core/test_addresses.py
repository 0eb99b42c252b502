from ipaddress import ip_address, ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmflow.core import addresses
from llmflow.core.addresses import MAX_HOPS

TRUSTED = [ip_network("192.0.2.0/24")]
proxies = st.ip_addresses(network=TRUSTED[0]).map(str)
clients = st.ip_addresses(network="198.51.100.0/24") | st.ip_addresses(network="2001:db8::/32")


def client_address(peer, forwarded_for, trusted):
    return addresses.client_address(peer, {"x-forwarded-for": forwarded_for}, trusted)


@given(clients, st.text(), st.lists(proxies, max_size=MAX_HOPS - 1), proxies)
def test_nothing_that_a_client_writes_changes_its_address(client, forged, hops, peer):
    assert client_address(peer, ", ".join([forged, str(client), *hops]), TRUSTED) == client
    assert client_address(str(client), ", ".join([forged, *hops]), TRUSTED) == client


@given(
    st.sampled_from(["", "unknown", "fe80::1%eth0", "198.51.100.1:", "[198.51.100.1]", "[::1]80"]),
    proxies,
    proxies,
)
def test_an_entry_that_is_no_plain_address_stops_at_the_last_trusted_hop(entry, hop, peer):
    assert client_address(peer, f"203.0.113.9, {entry}, {hop}", TRUSTED) == ip_address(hop)


@pytest.mark.parametrize(
    ("entry", "client"),
    [
        ("203.0.113.7:51234", "203.0.113.7"),
        ("[2001:db8::7]:51234", "2001:db8::7"),
        ("[2001:db8::7]", "2001:db8::7"),
        ("2001:db8::7:80", "2001:db8::7:80"),
        ("[::ffff:203.0.113.7]:80", "203.0.113.7"),
    ],
)
def test_a_forwarded_address_may_have_a_port(entry, client):
    assert client_address("127.0.0.1", entry, [ip_network("127.0.0.1")]) == ip_address(client)


def test_an_overlong_chain_stops_at_a_trusted_hop():
    chain = ",".join(["203.0.113.9", *["192.0.2.7"] * MAX_HOPS])
    assert client_address("::ffff:192.0.2.1", chain, TRUSTED) == ip_address("192.0.2.7")
