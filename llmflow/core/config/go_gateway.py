"""What to do about a name that the Go gateway's files hold, and ours do not."""

_NO_PROVIDERS = "only vLLM and llama.cpp servers are served, each by an upstream block; remove this model"
_ONE_UNIT = "prices are in GPU-hours per million tokens; convert them, and remove it"
_NO_PROFILES = "give each person a budget in the console or the admin API, and remove it"
_NO_CONTENT_LOG = "records and the audit log are in the database, and hold no prompt; remove it"

# By the block in which the Go gateway has the name. The top level is "".
ADVICE = {
    "": {
        "team": 'a share belongs to an organisation: write org "name" { ... } with its teams inside',
        "ha": "replicas share their limits through a redis block; write that instead",
        **dict.fromkeys(["profile", "workday", "default_profile", "session_window"], _NO_PROFILES),
        "guardrail": "nothing here filters prompts or answers; put a filter in front, and remove it",
        "fluids": "energy is not billed; price the GPU-hours that `export` gives, and remove it",
        "policy": "sizes are bounded for everyone in the limits block, and no field is required; remove it",
        "audit": "the audit log is always on, and is signed with the secret key; remove it",
        **dict.fromkeys(["logging", "export"], _NO_CONTENT_LOG),
        "tracing": "no traces are sent; follow a request by its x-request-id, and remove it",
        "mcp_server": "clients reach their MCP servers themselves; remove it",
        "federation": "give the peer a key and the usual base URL, and remove it",
    },
    "store": {
        "spool_dir": "the spool is in data_dir, which is set at the top level, and queue_size bounds it",
        "spool_max_bytes": "the spool is in data_dir, and queue_size bounds it, in records",
    },
    "pool": {
        "shares": "an org's share applies to every pool; a pool with other owners needs its own gateway",
        "borrow": "idle slots are lent to every organisation; headroom keeps some back, and a team's list "
        "of models keeps it out",
    },
    "model": {
        "slurm": "servers are not discovered; give each an upstream block, and reload when they change",
        "context_window": "write context_length",
        "orgs": "give each team a list of models in the console or the admin API, and remove it",
        **dict.fromkeys(["provider", "region", "model_id", "endpoint_override"], _NO_PROVIDERS),
        **dict.fromkeys(
            ["allow_external", "anthropic_betas", "credentials", "org_credentials"], _NO_PROVIDERS
        ),
    },
    "cost": {
        **dict.fromkeys(["unit", "price_date"], _ONE_UNIT),
        **dict.fromkeys(
            ["cache_write_5m_per_mtok", "cache_write_1h_per_mtok"],
            "writing to the cache costs the input price; remove it",
        ),
        "audio_per_hour": "write audio_per_minute, in GPU-hours",
    },
    "sso": {"min_refresh": "its key set is fetched at most once in 5 s; remove it"},
}
# Elsewhere, the names that are left out here are more likely slips of our own settings.
_ANYWHERE = {
    name: advice
    for names in ADVICE.values()
    for name, advice in names.items()
    if name not in ("team", "orgs", "shares", "min_refresh", "unit", "credentials")
}
LABELLED_JWT = "the Go gateway's several issuers are not carried over, so keep one jwt block"


def advice_on(block: str, name: str) -> str:
    """The ending for a message about an unknown name; empty unless it is the Go gateway's."""
    advice = ADVICE.get(block, {}).get(name) or _ANYWHERE.get(name)
    return f"; the Go gateway's {name} is not carried over: {advice}" if advice else ""
