# Two institutions on one pool of GPUs. Paths are relative to this file.
# Check it with: llmflow check-config -c examples/gateway.hcl

listen              = "127.0.0.1:8080"
public_url          = "https://llm.example"
data_dir            = "/var/lib/llmflow"
master_key_file     = "/etc/llmflow/master.key"
cache_salt_key_file = "/etc/llmflow/cache-salt.key"
trusted_proxies     = ["127.0.0.1"] # the reverse proxy that ends TLS

org "university" {
  share = 26 / 32 # it paid for 26 of the 32 GPUs
  team "lab-nlp" { weight = 2 }
  team "lab-vision" {}
}

org "institute" {
  share = 6 / 32
  team "lab-chem" {}
}

pool "b300" {
  capacity = 256 # sequences that the servers sustain together without preempting
}

model "llama-3.3-70b" {
  upstream_model = "meta-llama/Llama-3.3-70B-Instruct"
  aliases        = ["default"]
  pool           = "b300"
  context_length = 131072
  key_file       = "/etc/llmflow/vllm.key"

  # GPU-hours per million tokens.
  cost {
    input_per_mtok  = 0.02
    output_per_mtok = 0.20
    cached_per_mtok = 0.002
  }

  upstream "gpu01" {
    base_url   = "http://gpu01.example:8000"
    max_active = 256 # vLLM's --max-num-seqs
  }
  upstream "gpu02" {
    base_url   = "http://gpu02.example:8000"
    max_active = 256
  }
}

pool "workstation" {
  capacity = 4
}

model "smollm2" {
  engine = "llamacpp"
  pool   = "workstation"
  class  = "batch"
  upstream "desk" { base_url = "http://desk.example:8080" }
}
