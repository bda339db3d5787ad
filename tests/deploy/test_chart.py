"""What the chart renders and refuses."""

import base64
import json

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from deploy.generate import files
from moray.cli.main import main
from moray.config.serve import ServeConfig
from moray.messages.hardware import GroupHardware
from moray.moe.table import TRANSPORTS
from tests.deploy.tools import CHART, DEMO, EXAMPLES, GPU, NODES, notes, render, sizes, template
from tests.hardware import node

PODS_OF_4 = {"worker": {"maxRanksPerPod": 4}}
MONITORING = [f"--api-versions=monitoring.coreos.com/v1/{kind}" for kind in ("PodMonitor", "PrometheusRule")]


def test_the_generated_files_are_current():
    stale = [path.name for path, text in files().items() if path.read_text() != text]
    assert not stale, "run `python -m deploy.generate`"


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_serve_and_the_server_accept_each_example(example):
    release = render(example=example)
    ServeDeploySchema.model_validate(release.serve_config)
    assert ServeConfig.parse(release.settings).api_server_count >= release.workers["replicas"]


@pytest.mark.parametrize(
    ("values", "pods", "ranks", "gpus"),
    [
        (sizes(2), 1, 2, 2),
        (sizes(32), 4, 8, 8),
        (sizes(12), 2, 6, 6),
        (sizes(8, ep=2), 4, 2, 2),
        (sizes(4, tp=4), 2, 8, 8),
        (sizes(3, tp=4), 3, 4, 4),
        (sizes(3, gpus_per_rank=0.5), 1, 3, 2),
        (sizes(8) | {"worker": {"maxRanksPerPod": 4}}, 2, 4, 4),
    ],
)
def test_workers_follow_the_parallel_sizes(values, pods, ranks, gpus):
    release = render(values | {"rdma": {"resource": "rdma/ib"}}, GPU)
    workers = release.workers
    assert workers["replicas"] == workers["minReplicas"] == workers["maxReplicas"] == pods
    assert (workers["rayStartParams"]["num-cpus"], workers["rayStartParams"]["num-gpus"]) == (str(ranks), str(gpus))
    assert release.containers["worker"]["resources"]["limits"] == {"nvidia.com/gpu": str(gpus), "rdma/ib": "1"}
    assert "limits" not in release.containers["head"]["resources"]


@pytest.mark.parametrize(
    ("example", "values", "reason"),
    [
        (GPU, sizes(6, ep=4), "does not divide the 6 ranks"),
        (GPU, sizes(3, tp=2, ep=3), "must be a multiple of serve.tensor_parallel_size"),
        (GPU, sizes(1, tp=4) | {"worker": {"maxRanksPerPod": 2}}, "must share a pod"),
        (GPU, sizes(0), "data_parallel_size"),
        (GPU, {"serve": {"model": ""}}, "serve.model is required"),
        (GPU, {"serve": {"max_modle_len": 8}}, "max_modle_len"),
        (GPU, {"serve": {"api_key": ["x"]}}, "api_key"),
        (GPU, {"serve": {"gpu_memory_utilization": 90}}, "gpu_memory_utilization"),
        (GPU, {"serve": {"dtype": "float32"}}, "CPUs only"),
        (GPU, {"wroker": {}}, "wroker"),
        (GPU, {"worker": {"shm": "16 GB"}}, "shm"),
        (GPU, {"worker": {"resources": {"limits": {"nvidia.com/gpu": 1}}}}, "follow from the parallel sizes"),
        (GPU, {"cache": {"accessMode": "ReadWriteOnce"}}, "must be ReadWriteMany"),
        (GPU, {"cache": {"existingClaim": "mine"}}, "go together"),
        (GPU, {"env": {"HF_TOKEN": "x"}}, "use secrets.hubToken"),
        (GPU, {"secrets": {"apiKey": {"value": "x", "existingSecret": "y"}}}, "not both"),
        (GPU, {"secrets": {"apiKey": {"value": "x"}, "adminKey": {"value": "x"}}}, "must differ"),
        (DEMO, {"serve": {"all2all_backend": "deepep_high_throughput"}}, "needs GPUs"),
        (GPU, sizes(16, all2all_backend="deepep_low_latency"), "needs RDMA for a group of more than 8 ranks"),
        (GPU, sizes(2, all2all_backend="nvshmem", enable_dbo=True), "serve.enable_dbo needs two"),
        (GPU, sizes(2, all2all_backend="naive", deterministic=True), "serve.deterministic rules out"),
        (NODES, {"serve": {"all2all_backend": "nvshmem"}}, "needs 32 ranks in each pod"),
        (NODES, sizes(12, all2all_backend="deepep_high_throughput"), "takes expert groups of 2, 4, 8, 16"),
        (NODES, sizes(32, all2all_backend="deepep_low_latency") | PODS_OF_4, "needs 8 ranks in each pod"),
    ],
)
def test_impossible_values_fail_with_the_reason(example, values, reason):
    refused = template(values, example, check=False)
    assert refused.returncode and reason in refused.stderr


@pytest.mark.parametrize("example", [path for path in EXAMPLES if path != DEMO], ids=lambda path: path.stem)
def test_each_gpu_example_fits_80_gb_cards_with_deepep_and_graphs(example, test_data, tmp_path, capsys):
    release = render(example=example)
    limits = release.containers["worker"]["resources"]["limits"]
    model = test_data / "real" / release.settings["model"].replace("/", "--")
    (path := tmp_path / "moray.yaml").write_text(yaml.safe_dump(release.settings | {"model": str(model)}))
    cluster = ["--card-gib", "79.6", "--gpus-per-node", limits.pop("nvidia.com/gpu"), *["--no-rdma"] * (not limits)]
    main(["serve", "--config", str(path), "--dry-run", "--json", *cluster])
    plan = json.loads(capsys.readouterr().out)
    assert plan["fits"] and len(plan["ranks_per_node"]) == release.workers["replicas"]
    assert plan["largest_graph_tokens"] == 2048
    assert plan["transport"].startswith("deepep") and not plan["passed_over"]


@pytest.mark.parametrize("rdma", [False, True])
@pytest.mark.parametrize(("ranks", "per_pod"), [(1, 1), (6, 6), (8, 4), (12, 6), (16, 8), (16, 16), (40, 8)])
def test_the_chart_refuses_the_transports_that_the_server_would(ranks, per_pod, rdma):
    config = ServeConfig(model="model", data_parallel_size=ranks).settle(ranks)
    hardware = GroupHardware.on_nodes_like(node(per_pod, rdma=rdma, built=["pplx_kernels"]), config)
    pods = {"worker": {"maxRanksPerPod": per_pod}, "rdma": {"resource": "rdma/ib" * rdma}}
    for name, transport in TRANSPORTS.items():
        refusal = template(sizes(ranks, all2all_backend=name) | pods, GPU, check=False).stderr
        assert (f"{name} cannot run" in refusal) == bool(refusal) == bool(transport.obstacles(hardware)), name


@pytest.mark.parametrize(
    ("example", "values", "reason"),
    [
        (NODES, {"rdma": {"resource": ""}}, "it needs RDMA"),
        (NODES, PODS_OF_4, "it needs 8 ranks in each pod, and they would hold 4"),
        (NODES, sizes(40), "it takes expert groups of 2, 4, 8"),
        (NODES, sizes(40, deterministic=True), None),
        (NODES, {"serve": {"all2all_backend": "alltoall"}} | PODS_OF_4, None),
        (NODES, {}, None),
        (GPU, sizes(1), None),
        (DEMO, {}, None),
    ],
)
def test_auto_is_never_refused_and_the_notes_say_when_it_loses_deepep(example, values, reason, tmp_path):
    text = notes(tmp_path, values, example)
    assert f"DeepEP cannot be used: {reason}" in text if reason else "DeepEP" not in text


def test_an_image_is_required():
    assert "deploy/Dockerfile" in template({}, DEMO, "--set", "image.repository=", check=False).stderr


@pytest.mark.parametrize(
    "text", ['a: "b"\n---\nkind: Pod # {{ .Release.Name }}', "$(HOME) `id` $$ \\ '", "no", "1e3", "é\u2028😀\t "]
)
def test_values_stay_text(text):
    mapping = {"note": text}
    values = {
        "serve": {"model": text, "chat_template": text, "served_model_name": [text]},
        "env": {"NCCL_X": text, "GLOO_Y": 10_000_000, "NVSHMEM_Z": True},
        "worker": {"annotations": mapping, "nodeSelector": mapping},
        "service": {"annotations": mapping},
        "secrets": {"apiKey": {"value": text}},
    }
    release = render(values)
    assert [item["kind"] for item in release.objects] == [
        item["kind"] for item in render({"secrets": {"apiKey": {"value": "x"}}}).objects
    ]
    assert release.settings.items() >= values["serve"].items()
    for container in release.containers.values():
        env = {item["name"]: item.get("value") for item in container["env"]}
        assert [env[name] for name in values["env"]] == [text.replace("$", "$$"), "10000000", "true"]
    assert release.pods["worker"]["metadata"]["annotations"]["note"] == text
    assert (
        release.pods["worker"]["spec"]["nodeSelector"] == release.one("Service")["metadata"]["annotations"] == mapping
    )
    assert base64.b64decode(release.one("Secret")["data"]["api-key"]).decode() == text


@pytest.mark.parametrize(
    ("values", "expected"),
    [({}, ["1Gi", "16Gi"]), ({"head": {"shm": "2Gi"}, "worker": {"shm": "100G"}}, ["2Gi", "100G"])],
)
def test_every_pod_has_sized_shared_memory_three_probes_and_time_to_drain(values, expected):
    release = render(values, GPU)
    for (role, pod), size in zip(release.pods.items(), expected, strict=True):
        container = release.containers[role]
        [name] = [mount["name"] for mount in container["volumeMounts"] if mount["mountPath"] == "/dev/shm"]
        assert {"name": name, "emptyDir": {"medium": "Memory", "sizeLimit": size}} in pod["spec"]["volumes"]
        assert {"startupProbe", "livenessProbe", "readinessProbe", "lifecycle"} <= container.keys()
        assert pod["spec"]["terminationGracePeriodSeconds"] > release.settings["shutdown_timeout"] + 8


def test_rdma_brings_ipc_lock_and_nothing_more():
    release = render(example=NODES)
    worker = release.containers["worker"]
    assert worker["resources"]["limits"] == {"nvidia.com/gpu": "8", "rdma/ib": "1"}
    assert worker["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["IPC_LOCK"]}
    assert release.containers["head"]["securityContext"]["capabilities"] == {"drop": ["ALL"]}


def test_secrets_reach_pods_by_reference_only():
    release = render({"secrets": {"apiKey": {"value": "s3cret"}, "hubToken": {"existingSecret": "hub", "key": "t"}}})
    assert "s3cret" not in str(release.service) and release.cluster["authOptions"] == {"mode": "token"}
    for container in release.containers.values():
        assert {
            item["name"]: item["valueFrom"]["secretKeyRef"] for item in container["env"] if "valueFrom" in item
        } == {
            "MORAY_API_KEY": {"name": release.one("Secret")["metadata"]["name"], "key": "api-key"},
            "HF_TOKEN": {"name": "hub", "key": "t"},
        }


def test_an_empty_list_of_peers_admits_nobody():
    rules = render({"networkPolicy": {"clients": []}}).one("NetworkPolicy")["spec"]["ingress"]
    assert all(rule["from"] for rule in rules)
    assert [rule.get("ports") for rule in rules] == [None, [{"port": 8265}], [{"port": 8001}]]


@pytest.mark.parametrize("change", [{"serve": {"max_num_seqs": 8}}, {"secrets": {"apiKey": {"value": "new"}}}])
def test_a_change_of_settings_makes_a_new_cluster(change):
    before, after = render(), render(change)
    assert before.pods != after.pods and before.service["metadata"] == after.service["metadata"]


def test_monitoring_follows_the_operator_and_the_prefix():
    assert not render().all("PodMonitor")
    release = render({"serve": {"metrics_prefix": "vllm:"}}, DEMO, *MONITORING)
    monitor, head = release.one("PodMonitor")["spec"], release.containers["head"]
    assert monitor["selector"]["matchLabels"] == release.pods["head"]["metadata"]["labels"]
    port = {"name": monitor["podMetricsEndpoints"][0]["port"], "containerPort": release.settings["metrics_port"]}
    assert port in head["ports"]
    rules = " ".join(rule["expr"] for rule in release.one("PrometheusRule")["spec"]["groups"][0]["rules"])
    assert 'vllm:kv_cache_usage_perc{job="default/demo-moray"}' in rules and "vllm:time_to_first" in rules
    assert "moray_rank_steps_total" in rules and 'job="moray"' not in rules
    shipped = {name: text for item in release.all("ConfigMap") for name, text in item["data"].items()}
    assert shipped == {f"moray-{path.name}": path.read_text() for path in CHART.glob("dashboards/*")}
