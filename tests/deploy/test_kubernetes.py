"""Helm against a real API server that has KubeRay's definitions. No operator runs, and no pod."""

import json
import secrets

import pytest

from tests.deploy.tools import CHART, DEMO, EXAMPLES, GPU, IMAGE, PLATFORM, Release, background, need, render, run
from tests.server import free_port, wait_until

KINDS = "rayservices,services,configmaps,secrets,networkpolicies,podmonitors,prometheusrules"
PLATFORM_KINDS = "serviceaccounts,ingresses,poddisruptionbudgets"


def open_definition(kind):
    """Stands in for the Prometheus operator's, and checks no fields."""
    plural, schema = f"{kind.lower()}s", {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    names = {"kind": kind, "plural": plural}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.monitoring.coreos.com"},
        "spec": {"group": "monitoring.coreos.com", "scope": "Namespaced", "names": names, "versions": [version]},
    }


@pytest.fixture(scope="module")
def kube(tmp_path_factory, test_data):
    """Runs helm or kubectl against that server, and no other."""
    need("helm", "kubectl", "kube-apiserver", "etcd", "openssl")
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(16)
    clients, peers, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    run("openssl", "genrsa", "-out", folder / "key", 2048)
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "apiserver.crt")}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    }
    (folder / "config").touch(0o600)
    (folder / "config").write_text(json.dumps(config))

    def call(*command, **options):
        return run(*command, env={"KUBECONFIG": str(folder / "config"), "HOME": str(folder)}, **options)

    etcd = f"""etcd --data-dir={folder}/etcd --unsafe-no-fsync --listen-client-urls={clients}
        --advertise-client-urls={clients} --listen-peer-urls={peers}"""
    server = f"""kube-apiserver --etcd-servers={clients} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
        --endpoint-reconciler-type=none --secure-port={port} --cert-dir={folder} --token-auth-file={folder}/tokens
        --authorization-mode=RBAC --service-account-key-file={folder}/key --service-cluster-ip-range=10.0.0.0/24
        --service-account-signing-key-file={folder}/key --service-account-issuer=https://127.0.0.1:{port}
        --disable-admission-plugins=ServiceAccount"""
    with background(folder / "etcd.log", *etcd.split()), background(folder / "server.log", *server.split()):
        wait_until(lambda: call("kubectl", "get", "--raw=/readyz", check=False).stdout == "ok", 180, 1)
        call("kubectl", "apply", "--server-side", "-f", test_data / "kuberay-crds")
        for kind in ("PodMonitor", "PrometheusRule"):
            call("kubectl", "create", "-f", "-", input=json.dumps(open_definition(kind)))
        wait_until(lambda: call("kubectl", "get", KINDS, check=False).returncode == 0, 120, 0.5)
        yield call


def objects(kube, namespace, kinds=KINDS):
    return json.loads(kube("kubectl", "get", kinds, "-n", namespace, "-o", "json").stdout)["items"]


def create_pod(kube, namespace, name, template, *flags):
    pod = template | {"apiVersion": "v1", "kind": "Pod", "metadata": template["metadata"] | {"name": name}}
    kube("kubectl", "create", "-n", namespace, "--validate=strict", *flags, "-f", "-", input=json.dumps(pod))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_install_upgrade_and_uninstall(kube, example):
    name = example.stem
    kube("kubectl", "create", "namespace", name)
    flags = ["-n", name, *IMAGE, "-f", example, "--set", "secrets.apiKey.value=key"]
    kinds = KINDS
    if example == GPU:
        flags, kinds = [*flags, "-f", PLATFORM], f"{KINDS},{PLATFORM_KINDS}"
        for priority in ("serving", "ranks"):
            kube("kubectl", "create", "priorityclass", priority, "--value=1000")
    kube("helm", "install", name, CHART, *flags)
    assert len({item["kind"] for item in objects(kube, name, kinds)}) == len(kinds.split(","))
    [first] = objects(kube, name, "rayservices")

    release = Release(kube("helm", "get", "manifest", name, "-n", name).stdout)
    if "rdma:" not in example.read_text():  # IPC_LOCK is beyond every Pod Security level but `privileged`
        kube("kubectl", "label", "namespace", name, "pod-security.kubernetes.io/enforce=restricted")
    for role, pod in release.pods.items():
        create_pod(kube, name, role, pod, "--dry-run=server")

    kube("helm", "upgrade", name, CHART, *flags, "--set", "serve.max_num_seqs=7")
    [second] = objects(kube, name, "rayservices")
    assert '"max_num_seqs": 7' in second["spec"]["serveConfigV2"]
    in_place = first["spec"]["upgradeStrategy"]["type"] == "None"
    assert in_place == (name in ("deepseek-r1", "deepseek-v4-flash", "glm-5"))
    assert (first["metadata"]["uid"] != second["metadata"]["uid"]) == in_place

    kube("helm", "rollback", name, "-n", name)
    assert [item["spec"] for item in objects(kube, name, "rayservices")] == [first["spec"]]
    kube("helm", "uninstall", name, "-n", name)
    assert not objects(kube, name, kinds)
    assert len(objects(kube, name, "persistentvolumeclaims")) == (example != DEMO) + (example == GPU)


def test_an_autoscaled_release_installs_and_its_pods_are_restricted_ones(kube):
    name = "autoscaled"
    kube("kubectl", "create", "namespace", name)
    kube("kubectl", "label", "namespace", name, "pod-security.kubernetes.io/enforce=restricted")
    values = "serve.expert_parallel_size=2,serve.autoscaling_config.max_groups=3,autoscaler.resources.requests.cpu=1"
    kube("helm", "install", name, CHART, "-n", name, *IMAGE, "-f", GPU, "--set", values)
    [service] = objects(kube, name, "rayservices")
    cluster = service["spec"]["rayClusterConfig"]
    assert cluster["enableInTreeAutoscaling"] and [group["maxReplicas"] for group in cluster["workerGroupSpecs"]] == [
        1,
        2,
    ]

    release = Release(kube("helm", "get", "manifest", name, "-n", name).stdout)
    options = {
        key: cluster["autoscalerOptions"][key] for key in ("env", "resources", "securityContext", "volumeMounts")
    }
    release.pods["head"]["spec"]["serviceAccountName"] = name  # as the operator does, which adds the container too
    release.pods["head"]["spec"]["containers"].append({"name": "autoscaler", "image": "example/moray"} | options)
    for role, pod in release.pods.items():
        create_pod(kube, name, role, pod, "--dry-run=server")


def test_a_refused_install_leaves_nothing(kube):
    kube("kubectl", "create", "namespace", "refused")
    flags = ["-n", "refused", *IMAGE, "-f", DEMO, "--set", "serve.expert_parallel_size=3"]
    assert "does not divide" in kube("helm", "install", "refused", CHART, *flags, check=False).stderr
    assert not objects(kube, "refused")


def test_an_ingress_waits_until_every_pod_has_a_key(kube):
    kube("kubectl", "create", "namespace", "open")
    create_pod(kube, "open", "old", render().pods["worker"])
    kube(
        "kubectl", "create", "secret", "generic", "keys", "-n", "open", "--from-literal=blank=", "--from-literal=key=k"
    )

    def attempt(key):
        values = f"ingress.enabled=true,ingress.hosts[0].host=a.example,secrets.apiKey.existingSecret=keys,{key}"
        flags = ["-n", "open", *IMAGE, "-f", DEMO, "--set", values, "--dry-run=server"]
        return kube("helm", "install", "demo", CHART, *flags, check=False)

    assert "blank is empty in the Secret keys" in attempt("secrets.apiKey.key=blank").stderr
    assert "the pod old, which has no API key" in attempt("secrets.apiKey.key=key").stderr
    kube("kubectl", "delete", "pod", "old", "-n", "open")
    create_pod(kube, "open", "new", render({"secrets": {"apiKey": {"existingSecret": "keys"}}}).pods["worker"])
    assert attempt("secrets.apiKey.key=key").returncode == 0
