# Granite 3.1 1B on two CPU ranks in one pod.
serve:
  model: ibm-granite/granite-3.1-1b-a400m-instruct
  device: cpu
  data_parallel_size: 2
  max_model_len: 4096
  kv_cache_memory_bytes: 536870912
  enable_eplb: true
  eplb_config: {num_redundant_experts: 2}
worker:
  shm: 1Gi
  resources:
    requests: {cpu: "2", memory: 10Gi}
head:
  resources:
    requests: {cpu: 500m, memory: 3Gi}
