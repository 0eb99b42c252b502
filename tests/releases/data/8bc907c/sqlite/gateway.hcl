# The configuration that record.py gives to a release. The simulated engine stands in for every other
# server: its address replaces http://engine.example before the file is used.
listen                   = "127.0.0.1:0"
public_url               = "https://llm.example"
data_dir                 = "data"
workers                  = 1
retries                  = 1
budget_refresh           = "2s"
key_cache_ttl            = "5m"
shutdown_grace           = "5s"
auth_failures_per_minute = 1000
expose_overhead_header   = true
log_format               = "text"
cache_isolation          = "team"
trusted_proxies          = ["127.0.0.1"]
master_key_file          = "master.key"
cache_salt_key_file      = "file:salt.key"
metrics_token_file       = "service.token"

org "north" {
  share = 20 / 32
  team "nlp" { weight = 2 }
  team "vision" {}
}
org "Université Sud" {
  share = 0.25
  team "chem" {}
}

pool "main" {
  capacity            = 32
  overcommit          = 2
  headroom            = 1
  queue_size          = 100
  queue_bytes         = 16 * 1024 * 1024
  queue_timeout       = "1m30s"
  batch_queue_timeout = "10m"
  reclaim_after       = "500ms"
  reclaim_streams     = true
}

model "chat" {
  pool              = "main"
  engine            = "vllm"
  upstream_model    = "smollm2"
  key_file          = "service.token"
  aliases           = ["default"]
  context_length    = 8192
  max_output_tokens = 512
  media_hosts       = ["media.example"]
  cost {
    input_per_mtok  = 1.5
    cached_per_mtok = 0.125
    output_per_mtok = 11
  }
  upstream "gpu1" {
    base_url   = "http://engine.example/v1"
    max_active = 64
    drain      = false
  }
}
model "lab/bulk" {
  pool  = "main"
  class = "batch"
  cost { output_per_mtok = 3 }
  upstream "gpu1" {
    base_url = "http://engine.example"
    key_file = "service.token"
  }
}

fairshare { half_life = "72h" }

limits {
  max_body_bytes           = 1048576
  max_header_bytes         = 32768
  max_response_bytes       = 8388608
  max_sequences            = 16
  read_header_timeout      = "20s"
  read_timeout             = "30s"
  idle_timeout             = "1m"
  write_timeout            = "30s"
  upstream_connect_timeout = "20s"
  upstream_header_timeout  = "5m"
  upstream_idle_timeout    = "5m"
  max_request_duration     = "1h"
  heartbeat                = "20s"
}

health {
  interval          = "10s"
  timeout           = "10s"
  path              = "/health"
  failure_threshold = 5
  cooldown          = "1m"
}

routes {
  inference { allow = ["127.0.0.0/8", "192.0.2.0/24", "198.51.100.0/24"] }
  admin { allow = ["127.0.0.0/8"] }
  metrics { allow = ["127.0.0.1"] }
  healthz { allow = ["127.0.0.1", "::1"] }
}

tags {
  header  = "x-tags"
  allowed = ["course", "paper"]
}
cors { origins = ["https://chat.example"] }

alerts {
  webhook_url        = "http://engine.example/hook"
  webhook_token_file = "service.token"
}

vault {
  address    = "http://engine.example"
  token_file = "service.token"
  namespace  = "gpu"
  cache_ttl  = "10m"
}
key_rotation {
  vault_prefix   = "secret/keys"
  check_interval = "2h"
}

sso {
  issuer             = "https://id.example"
  client_id          = "llmflow"
  client_secret_file = "service.token"
  redirect_url       = "https://llm.example/admin/callback"
  scopes             = ["openid", "profile"]
  subject_claim      = "sub"
  username_claim     = "email"
  session_ttl        = "12h"
  role {
    claim = "groups"
    value = "north-admins"
    role  = "org_admin"
    org   = "north"
  }
}

jwt {
  issuer         = "https://id.example"
  audience       = "llmflow"
  type           = "at+jwt"
  jwks_url       = "http://engine.example/keys"
  subject_claim  = "sub"
  username_claim = "email"
  groups_claim   = "groups"
  clock_skew     = "30s"
  min_refresh    = "5m"
  rpm            = 60
  tpm            = 100000
  max_inflight   = 4
  map {
    value   = "nlp"
    team    = "nlp"
    project = "parser"
  }
}

scim {
  token_file = "scim.token"
  base_url   = "https://llm.example/scim/v2"
  group "Lab NLP" { team = "nlp" }
  group "Chem Leads" {
    team = "chem"
    role = "team_admin"
  }
}

store {
  kind = "sqlite"
  batch_size = 100
  retention = "8760h"
}
