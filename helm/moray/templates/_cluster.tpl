{{/* Built as data and printed as JSON, so that no value is ever read as YAML, a template or a shell word. */}}

{{/* Each worker pod listens itself, and the controller stays on the head, where a lost GPU node cannot take it. */}}
{{- define "moray.serveConfig" -}}
{{- $layout := include "moray.layout" . | fromJson -}}
{{- $replicas := mul (int $layout.pods) (int .Values.worker.ingressPerPod) -}}
{{- $args := merge (dict "host" "0.0.0.0" "port" 8000 "metrics_port" 8001 "api_server_count" $replicas) (deepCopy .Values.serve) -}}
{{- $ingress := dict "name" "ingress" "ray_actor_options" (dict "num_cpus" 0 "resources" (dict "ingress" 1)) -}}
{{- $controller := dict "name" "controller" "ray_actor_options" (dict "num_cpus" 0 "resources" (dict "node:__internal_head__" 0.001)) -}}
{{- $app := dict "name" "moray" "import_path" "moray.api:build_app" "args" $args "deployments" (list $ingress $controller) -}}
{{- toPrettyJson (dict "proxy_location" "Disabled" "applications" (list $app)) -}}
{{- end }}

{{- define "moray.env" -}}
{{- $plain := dict "RAY_worker_niceness" "0" "RAY_USAGE_STATS_ENABLED" "0" "RAY_USAGE_STATS_REPORT_URL" "http://127.0.0.1:9" -}}
{{- /* Ray's own limits, of 30 and 60 s, are too short for a cold or busy node. */ -}}
{{- $_ := merge $plain (dict "RAY_DASHBOARD_STARTUP_TIMEOUT_S" "300" "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT" "300") -}}
{{- $_ = merge $plain (dict "HF_HOME" "/cache/huggingface" "XDG_CACHE_HOME" "/cache" "TRITON_CACHE_DIR" "/cache/triton" "FLASHINFER_WORKSPACE_BASE" "/cache") -}}
{{- range $name, $value := .Values.env -}}
{{- $_ = set $plain $name (ternary $value (toJson $value) (kindIs "string" $value)) -}}
{{- end -}}
{{- $env := list -}}
{{- range $name, $value := $plain -}}
{{- /* Kubernetes would expand $(NAME). */ -}}
{{- $env = append $env (dict "name" $name "value" (replace "$" "$$" $value)) -}}
{{- end -}}
{{- range $name, $variable := dict "hubToken" "HF_TOKEN" "apiKey" "MORAY_API_KEY" "adminKey" "MORAY_ADMIN_KEY" -}}
{{- $secret := get $.Values.secrets $name -}}
{{- if hasKey $plain $variable -}}
{{- fail (printf "env.%s would be readable by anyone who can list pods: use secrets.%s" $variable $name) -}}
{{- else if $secret.existingSecret -}}
{{- $env = append $env (dict "name" $variable "valueFrom" (dict "secretKeyRef" (dict "name" $secret.existingSecret "key" $secret.key))) -}}
{{- else if $secret.value -}}
{{- $env = append $env (dict "name" $variable "valueFrom" (dict "secretKeyRef" (dict "name" (include "moray.name" $) "key" (kebabcase $name)))) -}}
{{- end -}}
{{- end -}}
{{- toJson $env -}}
{{- end }}

{{/* Takes the root and the role, head or worker. */}}
{{- define "moray.pod" -}}
{{- $root := index . 0 -}}
{{- $role := index . 1 -}}
{{- $v := $root.Values -}}
{{- $own := get $v $role -}}
{{- $worker := eq $role "worker" -}}
{{- $resources := deepCopy $own.resources -}}
{{- $security := deepCopy $v.securityContext -}}
{{- $cache := dict "emptyDir" dict -}}
{{- if $worker -}}
  {{- with (include "moray.layout" $root | fromJson).gpus -}}
  {{- $_ := merge $resources (dict "limits" (dict $own.gpuResource (toString .))) -}}
  {{- end -}}
  {{- with $v.rdma.resource -}}
  {{- $_ := merge $resources (dict "limits" (dict . (toString $v.rdma.count))) -}}
  {{- $_ = mergeOverwrite $security (dict "capabilities" (dict "add" (append (dig "capabilities" "add" list $security) "IPC_LOCK" | uniq))) -}}
  {{- end -}}
  {{- if eq $v.cache.kind "hostPath" -}}
  {{- $cache = dict "hostPath" (dict "path" $v.cache.hostPath "type" "Directory") -}}
  {{- else if ne $v.cache.kind "emptyDir" -}}
  {{- $cache = dict "persistentVolumeClaim" (dict "claimName" ($v.cache.existingClaim | default (include "moray.name" $root))) -}}
  {{- end -}}
{{- end -}}
{{- /* KubeRay applies a new Serve config to the running cluster, which stops it serving. With this it makes a new one. */ -}}
{{- $settings := dict "moray/settings" (list (include "moray.serveConfig" $root) $v.secrets | toJson | sha256sum) -}}
{{- /* The operator sends the Serve config only to a ready head, so the head's probes can ask about Ray alone. */ -}}
{{- $live := ternary (dict "path" "/health/live" "port" 8000) (dict "path" "/api/healthz" "port" 52365) $worker -}}
{{- $ready := ternary (dict "path" "/health" "port" 8000) $live $worker -}}
metadata:
  labels:
    {{- include "moray.selector" $root | nindent 4 }}
    app.kubernetes.io/component: {{ $role }}
  annotations: {{ merge $settings $own.annotations | toJson }}
spec:
  automountServiceAccountToken: false
  enableServiceLinks: false
  terminationGracePeriodSeconds: {{ add (int (ceil $v.serve.shutdown_timeout)) 45 }}
  securityContext: {{ toJson $v.podSecurityContext }}
  nodeSelector: {{ toJson $own.nodeSelector }}
  tolerations: {{ toJson $own.tolerations }}
  affinity: {{ toJson $own.affinity }}
  {{- with $own.runtimeClassName }}
  runtimeClassName: {{ toJson . }}
  {{- end }}
  {{- with $v.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ toJson . }}
    {{- end }}
  {{- end }}
  containers:
    - name: ray
      image: {{ printf "%s:%s" $v.image.repository ($v.image.tag | default $root.Chart.AppVersion) | toJson }}
      imagePullPolicy: {{ $v.image.pullPolicy }}
      env: {{ include "moray.env" $root }}
      resources: {{ toJson $resources }}
      securityContext: {{ toJson $security }}
      ports:
        - {name: serve, containerPort: 8000}
        {{- if not $worker }}
        - {name: gcs-server, containerPort: 6379}
        - {name: dashboard, containerPort: 8265}
        - {name: moray-metrics, containerPort: 8001}
        {{- end }}
      startupProbe:
        httpGet: {{ toJson $live }}
        periodSeconds: 5
        timeoutSeconds: 5
        failureThreshold: 180
      livenessProbe:
        httpGet: {{ toJson $live }}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 12
      readinessProbe:
        httpGet: {{ toJson $ready }}
        periodSeconds: 5
        timeoutSeconds: 5
        failureThreshold: 2
      {{- /* The pause lets Services forget the pod. The head goes first, so that no ranks leave under another pod's streams. */}}
      lifecycle:
        preStop:
          exec:
            command: [sh, -c, {{ ternary "sleep 8; exec moray drain --this-node" "sleep 3; exec moray drain" $worker | toJson }}]
      volumeMounts:
        - {name: shared-mem, mountPath: /dev/shm}
        - {name: cache, mountPath: /cache}
        {{- range $v.extraVolumeMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    - {name: shared-mem, emptyDir: {medium: Memory, sizeLimit: {{ toJson $own.shm }}}}
    - {{ set $cache "name" "cache" | toJson }}
    {{- range $v.extraVolumes }}
    - {{ toJson . }}
    {{- end }}
{{- end }}

{{- define "moray.cluster" -}}
{{- $layout := include "moray.layout" . | fromJson -}}
rayVersion: {{ toJson .Values.ray.version }}
authOptions:
  mode: token
  {{- with .Values.ray.tokenSecret }}
  secretName: {{ toJson . }}
  {{- end }}
headGroupSpec:
  rayStartParams: {num-cpus: "0", num-gpus: "0", object-store-memory: "268435456"}
  template:
    {{- include "moray.pod" (list . "head") | nindent 4 }}
workerGroupSpecs:
  - groupName: ranks
    replicas: {{ $layout.pods }}
    minReplicas: {{ $layout.pods }}
    maxReplicas: {{ $layout.pods }}
    {{- /* A rank takes one of Ray's CPUs, so no pod can get more than its share. */}}
    rayStartParams:
      num-cpus: "{{ $layout.perPod }}"
      num-gpus: "{{ $layout.gpus }}"
      object-store-memory: "268435456"
      resources: '"{\"ingress\": {{ int .Values.worker.ingressPerPod }}}"'
    template:
      {{- include "moray.pod" (list . "worker") | nindent 6 }}
{{- end }}
