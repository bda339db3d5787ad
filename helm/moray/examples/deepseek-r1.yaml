# DeepSeek-R1 on four nodes of eight Hopper GPUs, joined by InfiniBand.
# No transport is named: `auto` takes DeepEP's low-latency kernels, in CUDA graphs, for decoding, and its
# high-throughput kernels for prompts.
serve:
  model: deepseek-ai/DeepSeek-R1
  data_parallel_size: 32
  max_model_len: 32768
  enable_eplb: true
  eplb_config: {num_redundant_experts: 32}
  startup_timeout: 10800   # the first start downloads about 700 GB
  shutdown_timeout: 600
env:
  NCCL_IB_HCA: mlx5
worker:
  ingressPerPod: 2
  shm: 64Gi
  resources:
    requests: {cpu: "64", memory: 512Gi}
rdma:
  resource: rdma/ib
cache:
  kind: claim
  size: 1Ti
upgradeStrategy: InPlace
