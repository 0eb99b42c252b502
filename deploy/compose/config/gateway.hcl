# The gateway of compose.yaml. After a change: docker compose exec gateway sh -c 'kill -HUP 1'

listen          = "0.0.0.0:8080"
public_url      = "https://llm.example"
data_dir        = "/var/lib/llmflow"
workers         = 2
log_format      = "json"
trusted_proxies = ["172.30.80.1"] # the host, as seen from the containers

master_key_file     = "/run/secrets/master.key"
cache_salt_key_file = "/run/secrets/cache-salt.key"
secret_key_file     = "/run/secrets/secret.key"
metrics_token_file  = "/run/secrets/metrics.token"

store {
  kind     = "postgres"
  dsn_file = "/run/secrets/postgres.url"
}

redis {
  url_file = "/run/secrets/valkey.url"
}

org "default" {
  share = 1
  team "default" {}
}

pool "main" {
  capacity = 256
}

model "my-model" {
  pool     = "main"
  key_file = "/run/secrets/engine.key"

  # GPU-hours per million tokens.
  cost {
    input_per_mtok  = 0.02
    cached_per_mtok = 0.002
    output_per_mtok = 0.20
  }

  upstream "gpu01" {
    base_url   = "http://gpu01.example:8000"
    max_active = 256 # vLLM's --max-num-seqs
  }
}
