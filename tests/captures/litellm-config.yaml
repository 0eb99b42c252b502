# Made up, for the Équipe Génie.
model_list:
  - model_name: chat
    litellm_params:
      model: hosted_vllm/org/llama-8b
      api_base: http://gpu1.example:8000/v1
      api_key: secret-of-the-engine
      max_parallel_requests: 32
      input_cost_per_token: 1e-7
      output_cost_per_token: 0.0000004
    model_info:
      access_groups: [general]
  - model_name: chat
    litellm_params:
      model: hosted_vllm/org/llama-8b
      api_base: http://gpu2.example:8000/v1
      api_key: secret-of-the-engine
      max_parallel_requests: 16
  - model_name: modèle
    litellm_params:
      model: openai/bge
      api_base: http://gpu3.example:8080
      api_key: none
  - model_name: claude
    litellm_params:
      model: anthropic/claude
      api_key: os.environ/ANTHROPIC_API_KEY
router_settings:
  model_group_alias:
    gpt-4o: chat
    hidden: {model: modèle, hidden: true}
  fallbacks: [{chat: [claude]}]
general_settings:
  master_key: sk-secret-master
