# GLM-5.2 on four nodes of eight Hopper GPUs, joined by InfiniBand.
# Its plan fits. One rank of it has run, with random weights, but never the whole model.
serve:
  model: zai-org/GLM-5.2-FP8
  data_parallel_size: 32
  max_model_len: 131072
  enable_eplb: true
  eplb_config: {num_redundant_experts: 32}
  startup_timeout: 10800   # the first start downloads about 750 GB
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
