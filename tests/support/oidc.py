"""OpenID providers: a real one, and a scripted one for the answers that a real one will not give."""

import base64
import contextlib
import hashlib
import json
import secrets
import shutil
import threading
import time
from collections import Counter
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa

from accounts.identity import sso
from tests.support.processes import answers, free_port, running, wait_until
from tests.support.real import INSTALLED, SCRIPTS

# Authentik's issuers end in a slash.
ISSUER_PATH = "/application/o/gw/"
REAL_CLIENT_SECRET = "a secret: 100%+"


@cache
def rsa_key(name):
    return rsa.generate_private_key(65537, 2048)


def public_jwk(key, kid, algorithm="RS256", **fields):
    return jwt.get_algorithm_by_name(algorithm).to_jwk(key.public_key(), as_dict=True) | {
        "kid": kid,
        **fields,
    }


def segment(content):
    encoded = content if isinstance(content, bytes) else json.dumps(content).encode()
    return base64.urlsafe_b64encode(encoded).rstrip(b"=").decode()


def present(fields):
    return {name: value for name, value in fields.items() if value is not None}


class ScriptedProvider(ThreadingHTTPServer):
    """Wherever a test gives claims, headers or metadata, None leaves one out."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.issuer = f"http://127.0.0.1:{self.server_port}{ISSUER_PATH}"
        self.keys = [public_jwk(rsa_key("first"), "first")]
        self.metadata, self.userinfo = {}, {}
        # A route's status and body, in place of its usual ones. Text is sent as it is.
        self.answers = {}
        self.calls = Counter()
        # The routes that answer 503, and an event that every answer waits for.
        self.down = set()
        self.answering = threading.Event()
        self.answering.set()
        self._codes = {}

    def claims(self, **claims):
        now = int(time.time())
        usual = {"iss": self.issuer, "aud": "llmflow", "sub": "s-1", "iat": now, "exp": now + 300}
        return present(usual | {"preferred_username": "ada", "groups": ["lab"]} | claims)

    def token(self, key=None, header=None, **claims):
        """Put together here, since PyJWT refuses to write some of what tests need."""
        header = present({"alg": "RS256", "kid": "first", "typ": "at+jwt"} | (header or {}))
        signed = f"{segment(header)}.{segment(self.claims(**claims))}"
        signature = jwt.get_algorithm_by_name(header["alg"]).sign(signed.encode(), key or rsa_key("first"))
        return f"{signed}.{segment(signature)}"

    def authorize(self, url, **token):
        """What signing in at the provider does: returns the query that the browser brings back."""
        asked, code = dict(parse_qsl(urlsplit(url).query)), secrets.token_hex()
        token = {"nonce": asked["nonce"], **token, "header": {"typ": "JWT", **token.get("header", {})}}
        self._codes[code] = asked, self.token(**token), token.get("sub", "s-1")
        return {"code": code, "state": asked["state"]}

    def answer(self, route, headers, form):
        self.calls[route] += 1
        self.answering.wait(20)
        if route in self.down:
            return 503, {}
        if route in self.answers:
            return self.answers[route]
        if route == "discovery":
            names = ["authorization_endpoint", "token_endpoint", "userinfo_endpoint", "end_session_endpoint"]
            endpoints = {name: self.issuer + name.partition("_")[0] for name in [*names, "jwks_uri"]}
            return 200, present({"issuer": self.issuer, **endpoints, **self.metadata})
        if route == "token":
            self.token_request = headers, form
            return self._exchange(form)
        if route == "userinfo":
            return 200, {"sub": headers["authorization"].removeprefix("Bearer opaque-"), **self.userinfo}
        return (200, {"keys": self.keys}) if route == "jwks" else (404, {})

    def _exchange(self, form):
        asked, self.id_token, subject = self._codes.get(form["code"], ({}, None, None))
        challenge = segment(hashlib.sha256(form["code_verifier"].encode()).digest())
        if (asked.get("code_challenge"), asked.get("redirect_uri")) != (challenge, form["redirect_uri"]):
            return 400, {"error": "invalid_grant"}
        return 200, {"id_token": self.id_token, "access_token": f"opaque-{subject}"}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        route = self.path.removeprefix(ISSUER_PATH).replace(".well-known/openid-configuration", "discovery")
        form = dict(parse_qsl(self.rfile.read(int(self.headers.get("content-length", 0))).decode()))
        status, answer = self.server.answer(route, self.headers, form)
        self.send_response(status)
        self.end_headers()
        self.wfile.write((answer if isinstance(answer, str) else json.dumps(answer)).encode())

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def scripted_provider():
    sso.provider_of.cache_clear()
    with ScriptedProvider() as server:
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        yield server
        server.answering.set()
        server.shutdown()


@pytest.fixture
def provider():
    with scripted_provider() as server:
        yield server


@contextlib.contextmanager
def real_provider(log, redirect_url, processes=None):
    """Runs tests/real/oidc-provider.mjs on a free port, and gives its issuer, a key of `processes` too."""
    installed = INSTALLED / "node"
    if not (shutil.which("node") and (installed / "node_modules" / "oidc-provider").exists()):
        pytest.skip(f"oidc-provider is not installed: npm install --prefix {installed} oidc-provider@9.16.1")
    port = free_port()
    with running(["node", SCRIPTS / "oidc-provider.mjs", installed, port, redirect_url], log) as process:
        issuer = f"http://127.0.0.1:{port}"
        wait_until(lambda: answers(f"{issuer}/.well-known/openid-configuration"), process, log)
        if processes is not None:
            processes[issuer] = process
        yield issuer
