# DeepSeek-V4-Flash on one node of eight Hopper GPUs.
# Its plan fits, but it has run only with random weights, cut to a few layers.
serve:
  model: deepseek-ai/DeepSeek-V4-Flash
  data_parallel_size: 8
  max_model_len: 262144
  enable_eplb: true
  eplb_config: {num_redundant_experts: 8}
  startup_timeout: 3600   # the first start downloads about 160 GB
  shutdown_timeout: 600
worker:
  ingressPerPod: 2
  shm: 64Gi
  resources:
    requests: {cpu: "64", memory: 512Gi}
cache:
  kind: claim
  size: 300Gi
upgradeStrategy: InPlace
