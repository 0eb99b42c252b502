import codecs
import unicodedata
from decimal import Decimal
from pathlib import Path

import pytest

from llmflow.core.config import ConfigError, load, loads
from llmflow.core.config.secret_checks import secret_problems
from llmflow.core.config.secret_references import VaultReference
from tests.support.configuration import BASE, model, pool, write_config

EXAMPLE = Path(__file__).parents[4] / "examples" / "gateway.hcl"
URL = "http://gpu.example"


def smtp(sender="Équipe <ops@université.example>", to="ann@lab.example"):
    return f'alerts {{\nsmtp {{\nserver = "mail.example:25"\nfrom = "{sender}"\nto = "{to}"\n}}\n}}'


def problems(*parts):
    with pytest.raises(ConfigError) as raised:
        loads("\n".join([*parts, BASE]))
    return str(raised.value).splitlines()


def test_the_example_loads():
    example = load(EXAMPLE)
    assert example.orgs["university"].share == Decimal("0.8125")
    assert example.models[example.model_names["default"]].served_name == "meta-llama/Llama-3.3-70B-Instruct"
    assert example.pools["b300"].queue_timeout == 120


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("  ", "\t").rstrip().encode(),
        lambda text: unicodedata.normalize("NFD", text).encode(),
    ],
    ids=["bom", "crlf", "cr", "utf-16", "tabs", "decomposed"],
)
def test_a_file_loads_the_same_however_an_editor_saved_it(tmp_path, save):
    path = tmp_path / "gateway.hcl"
    text = EXAMPLE.read_text().replace("lab-chem", "Équipe Génie")
    path.write_text(text, encoding="utf-8")
    clean = load(path)
    path.write_bytes(save(text))
    assert load(path) == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"#" * 2_000_000, "1:1: the file is larger than"), (b"a = 1\n# caf\xe9", "2:6: not UTF-8")],
    ids=["large", "latin-1"],
)
def test_a_file_that_cannot_be_text_is_refused(tmp_path, content, message):
    (tmp_path / "g.hcl").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        load(tmp_path / "g.hcl")


def test_every_problem_is_listed_at_once_and_in_order():
    assert problems("retrys = 1", "limits {", '  heartbeat = "5 s"', "}", 'org "p" {}') == [
        'gateway.hcl:1:1: unknown attribute "retrys" at the top level; did you mean "retries"?',
        'gateway.hcl:3:3: heartbeat must be a duration such as "30s", "1h30m" or "168h" '
        "(the largest unit is h)",
        'gateway.hcl:5:1: org needs "share"',
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('org "west" { share = 0.1 }', "sum is 1.1"),
        ('org "west" {\nshare = 0\nteam "nlp" {}\n}', "team names are global"),
        (pool() + pool(), 'pool "main" is already declared on line 1'),
        (pool(capacity=0), "from 1 to 1048576"),
        (pool(capacity=1.5), "whole number"),
        (pool(extra="headroom = 4"), "less than capacity"),
        (pool(extra="headroom = 1\nreclaimable_slots = 4"), "together must not be more than capacity"),
        (pool() + model(URL, pool="mian"), 'unknown pool "mian"; did you mean "main"?'),
        (pool() + model(), "at least one upstream"),
        (pool() + model(extra='join {\ntoken_file = "t"\nnetworks = ["::1"]\n}'), "capacity follows them"),
        ('pool "main" {}' + model(extra='join {\ntoken_file = "t"\nnetworks = []\n}'), "must list those"),
        ('pool "main" {}' + model(extra='join { token_file = "t" }'), 'join needs "networks"'),
        (pool() + model("ftp://gpu.example"), "http:// or https://"),
        (pool() + model(f"{URL}?x=1"), "no query"),
        (pool() + model(URL, extra='aliases = ["chat"]'), "already names a model"),
        (pool() + model(URL) + model(URL, name="b", engine="llamacpp"), "same pool and engine"),
        ("workers = 2", "need a redis block"),
        ('store { kind = "postgres" }', "needs"),
        ('health { interval = "0s" }', "longer than zero"),
        ('trusted_proxies = ["proxy.example"]', "item 1 must be an address"),
        (
            'sso {\nissuer = "https://a.example"\nclient_id = "a"\nredirect_url = "https://b.example/"\n}',
            "must end in /admin/callback",
        ),
        ('data_dir = "~/llmflow"', "not expanded"),
        ('metrics_token_file = "$HOME/token"', "not expanded"),
        ("retries\u00a0= 1", "no-break space"),
        ('org "west" { share = 0,1 }', "like 1234.5"),
        ("limits = 3", "is a block"),
        (smtp(to="andré@lab.example"), "ASCII before the @"),
        (smtp(sender="Ops <opé@lab.example>"), "ASCII before the @"),
        (smtp(to="a b@lab..example"), "e-mail address"),
        (smtp(to="ann, bob@lab.example"), "e-mail address"),
        (smtp(to="ann@lab.example;"), "one e-mail address"),
        ('metrics_token_file = "vault:secret/../sys#x"', "must be vault:"),
    ],
)
def test_a_wrong_setting_is_explained(text, message):
    (line,) = problems(text)
    assert message in line


def test_credentials_in_a_url_are_refused_and_not_repeated():
    (line,) = problems(pool(), model("http://user:hunter2@gpu.example"))
    assert "credentials" in line
    assert "hunter2" not in line


def test_absent_is_not_zero():
    assert (loads(BASE).retries, loads(f"retries = 0\n{BASE}").retries) == (2, 0)


@pytest.mark.parametrize(
    ("text", "seconds"), [("1h30m", 5400), ("1.5s", 1.5), ("250ms", 0.25), ("168h", 604800)]
)
def test_durations_are_written_as_in_go(text, seconds):
    assert loads(f'key_cache_ttl = "{text}"\n{BASE}').key_cache_ttl == seconds


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_a_base_url_means_the_same_with_any_part_of_the_api_path(suffix):
    assert list(loads(BASE + pool() + model(f"{URL}/llm{suffix}")).servers) == [f"{URL}/llm"]


def test_thirds_add_up_to_one():
    orgs = "".join(
        f'org "{name}" {{ share = {share} }}\n'
        for name, share in zip("abc", ["2/3", "1/6", "1/6"], strict=True)
    )
    assert len(loads(f'cache_isolation = "none"\n{orgs}').orgs) == 3


def test_paths_are_relative_to_the_file_and_references_may_name_vault(tmp_path):
    loaded = load(write_config(tmp_path, 'metrics_token_file = "vault:secret/llm/prod#token?version=3"'))
    assert (loaded.data_dir, loaded.master_key_file.path) == (tmp_path / "data", tmp_path / "master.key")
    assert loaded.metrics_token_file == VaultReference("secret", "llm/prod", "token", 3)


def test_secret_files_are_checked_with_the_rest(tmp_path):
    path = write_config(tmp_path, 'metrics_token_file = "file:absent"', "retries = -1")
    (tmp_path / "salt.key").write_text("too-short")
    (tmp_path / "master.key").write_text("\n")
    with pytest.raises(ConfigError) as raised:
        load(path, secret_problems)
    empty, short, absent, negative = str(raised.value).splitlines()
    assert "is empty" in empty
    assert "at least 32 bytes" in short
    assert "too-short" not in short
    assert "No such file" in absent
    assert "retries" in negative


@pytest.mark.parametrize(
    ("text", "secret", "message"),
    [
        (pool() + model(URL, upstream='key_file = "s"'), "clé-hidden", "is not ASCII"),
        ('alerts { webhook_token_file = "s" }', "\u201chidden\u201d", "is not ASCII"),
        ('store {\nkind = "postgres"\ndsn_file = "s"\n}', "mysql://u:hidden@db.example/x", "must hold"),
        ('redis { url_file = "s" }', "hidden@cache.example:6379", "a URL: redis://"),
    ],
)
def test_a_secret_that_cannot_serve_its_purpose_is_refused_and_not_repeated(tmp_path, text, secret, message):
    (tmp_path / "s").write_text(secret, encoding="utf-8")
    with pytest.raises(ConfigError, match=message) as raised:
        load(write_config(tmp_path, text), secret_problems)
    assert "hidden" not in str(raised.value)


@pytest.mark.parametrize("text", ["", "\n \n", "# To do.\n"])
def test_an_empty_file_is_called_empty(text):
    with pytest.raises(ConfigError, match=r"^gateway.hcl:1:1: the file is empty.*`init`$"):
        loads(text)


def test_a_model_without_a_pool_takes_the_pool_of_its_own_name():
    without_pool = model(URL).replace('pool     = "main"', "")
    assert loads(BASE + pool() + pool("chat") + without_pool).models["chat"].pool == "chat"
    (problem,) = problems(pool(), without_pool)
    assert problem.endswith('model "chat" needs "pool", since no pool has its name')
