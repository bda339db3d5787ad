"""The schema of the chart's values. Its `serve` section is the server's own."""

from typing import Any

from moray.config.serve import ServeConfig

Schema = dict[str, Any]
SET_BY_CHART = ("host", "port", "metrics_port", "api_server_count", "api_key", "admin_key", "ray_address")
TEXT, SWITCH, MAPPING = {"type": "string"}, {"type": "boolean"}, {"type": "object"}
COUNT = {"type": "integer", "minimum": 1}
MAPPINGS = {"type": "array", "items": MAPPING}
TEXTS = {"type": "object", "additionalProperties": TEXT}


def matching(pattern: str) -> Schema:
    return TEXT | {"pattern": f"^({pattern})$"}


def one_of(*values: object) -> Schema:
    return {"enum": list(values)}


def record(**fields: Schema) -> Schema:
    return MAPPING | {"properties": fields, "required": list(fields), "additionalProperties": False}


def settings() -> Schema:
    whole = ServeConfig.model_json_schema()

    def plain(schema: Schema) -> Schema:
        """Without prose, references or nulls: to Helm, null means that the key is left out."""
        schema = whole["$defs"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
        kept = {key: value for key, value in schema.items() if key not in ("title", "description", "default", "$defs")}
        if "properties" in kept:
            kept["properties"] = {name: plain(field) for name, field in kept["properties"].items()}
        if "anyOf" in kept:
            options = [plain(option) for option in kept["anyOf"] if option.get("type") != "null"]
            return options[0] if len(options) == 1 else {"anyOf": options}
        if kept.get("type") == "array":
            kept["type"] = ["array", "string"]  # the server takes one string as a list of one
        return kept

    schema = plain(whole)
    for name in SET_BY_CHART:
        schema["properties"].pop(name, None)
    schema["properties"] |= {"model": TEXT, "device": one_of("cpu", "cuda")}  # `auto` would not size the pods
    return schema | {"required": ["model", "device", "data_parallel_size", "tensor_parallel_size", "shutdown_timeout"]}


def values_schema() -> Schema:
    size, name = matching(r"[1-9][0-9]*(\.[0-9]+)?[MGT]i?"), matching("[a-z0-9]([-.a-z0-9]*[a-z0-9])?|")
    resource = r"[-.a-z0-9]+/[-._A-Za-z0-9]+"
    resources = MAPPING | {"properties": {"requests": MAPPING, "limits": MAPPING}, "additionalProperties": False}
    pod = {"shm": size, "resources": resources, "nodeSelector": TEXTS, "tolerations": MAPPINGS}
    pod |= {"affinity": MAPPING, "annotations": TEXTS}
    secret = record(value=TEXT, existingSecret=name, key=matching("[-._A-Za-z0-9]+"))
    optional = one_of("auto", True, False)
    values = record(
        image=record(
            repository=matching(r"[-._:/A-Za-z0-9]*"),
            tag=matching(r"[-._:@A-Za-z0-9]*"),
            pullPolicy=one_of("Always", "IfNotPresent", "Never"),
            pullSecrets={"type": "array", "items": name},
        ),
        serve=settings(),
        env=MAPPING
        | {
            "propertyNames": matching("[A-Za-z_][A-Za-z0-9_]*"),
            "additionalProperties": {"type": ["string", "number", "boolean"]},
        },
        worker=record(
            maxRanksPerPod=COUNT, ingressPerPod=COUNT, gpuResource=matching(resource), runtimeClassName=name, **pod
        ),
        head=record(**pod),
        rdma=record(resource=matching(f"{resource}|"), count=COUNT),
        cache=record(
            kind=one_of("emptyDir", "claim", "existingClaim", "hostPath"),
            size=size,
            accessMode=one_of("ReadWriteMany", "ReadWriteOnce", "ReadWriteOncePod"),
            storageClass=name,
            existingClaim=name,
            hostPath=matching("/.*|"),
        ),
        extraVolumes=MAPPINGS,
        extraVolumeMounts=MAPPINGS,
        secrets=record(hubToken=secret, apiKey=secret, adminKey=secret),
        ray=record(version=matching(r"[0-9]+\.[0-9]+\.[0-9]+"), tokenSecret=name),
        upgradeStrategy=one_of("NewCluster", "InPlace"),
        service=record(
            type=one_of("ClusterIP", "NodePort", "LoadBalancer"), port=COUNT | {"maximum": 65535}, annotations=TEXTS
        ),
        podSecurityContext=MAPPING,
        securityContext=MAPPING,
        networkPolicy=record(enabled=SWITCH, clients=MAPPINGS, operator=MAPPINGS, prometheus=MAPPINGS),
        monitoring=record(
            podMonitor=optional,
            alerts=optional,
            interval=matching("[1-9][0-9]*[sm]"),
            labels=TEXTS,
            dashboards=SWITCH,
            dashboardLabels=TEXTS,
        ),
    )
    values["properties"]["global"] = MAPPING  # Helm adds it to a subchart's values
    return {"$schema": "http://json-schema.org/draft-07/schema#"} | values
