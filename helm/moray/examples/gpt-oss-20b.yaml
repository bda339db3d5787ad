# gpt-oss-20b on two Hopper GPUs in one pod.
serve:
  model: openai/gpt-oss-20b
  data_parallel_size: 2
  enable_eplb: true
  eplb_config: {num_redundant_experts: 2}
cache:
  kind: claim
  size: 50Gi
