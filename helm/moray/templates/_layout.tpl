{{/* How the ranks fall into pods, as JSON: ranks, group, perPod, pods, gpus (of one pod). */}}
{{- define "moray.layout" -}}
{{- $serve := .Values.serve -}}
{{- $tp := int $serve.tensor_parallel_size -}}
{{- $ranks := mul (int $serve.data_parallel_size) $tp -}}
{{- $group := int ($serve.expert_parallel_size | default $ranks) -}}
{{- if mod $ranks $group -}}
{{- fail (printf "serve.expert_parallel_size %d does not divide the %d ranks (data x tensor parallel size) into whole groups" $group $ranks) -}}
{{- end -}}
{{- if mod $group $tp -}}
{{- fail (printf "serve.expert_parallel_size %d must be a multiple of serve.tensor_parallel_size %d" $group $tp) -}}
{{- end -}}
{{- $perPod := 0 -}}
{{- range untilStep $tp (int (add1 (min $group (int .Values.worker.maxRanksPerPod)))) $tp -}}
{{- if not (mod $group .) }}{{ $perPod = . }}{{ end -}}
{{- end -}}
{{- if not $perPod -}}
{{- fail (printf "the %d ranks of serve.tensor_parallel_size must share a pod: raise worker.maxRanksPerPod" $tp) -}}
{{- end -}}
{{- $perGpu := int (floor (addf (divf 1 ($serve.gpus_per_rank | default 1)) 0.000001)) -}}
{{- $gpus := ternary (div (add $perPod $perGpu -1) $perGpu) 0 (eq $serve.device "cuda") -}}
{{- toJson (dict "ranks" $ranks "group" $group "perPod" $perPod "pods" (div $ranks $perPod) "gpus" $gpus) -}}
{{- end }}

{{/* Takes the root and a transport's name. Why the server would not run it on these pods; empty if it would. */}}
{{- define "moray.obstacle" -}}
{{- $root := index . 0 -}}
{{- $v := $root.Values -}}
{{- $needs := get ($root.Files.Get "transports.json" | fromJson).needs (index . 1) | default dict -}}
{{- $layout := include "moray.layout" $root | fromJson -}}
{{- $group := int $layout.group -}}
{{- $perPod := int $layout.perPod -}}
{{- $together := min $group (int ($needs.nodeRanks | default $perPod)) -}}
{{- if and $needs.gpus (eq $v.serve.device "cpu") -}}
it needs GPUs, and serve.device is cpu
{{- else if and $needs.rankCounts (not (has $layout.group $needs.rankCounts)) -}}
it takes expert groups of {{ join ", " $needs.rankCounts }} ranks, not {{ $group }}
{{- else if mod $perPod $together -}}
it needs {{ $together }} ranks in each pod, and they would hold {{ $perPod }} (see worker.maxRanksPerPod)
{{- else if and $needs.rdma (gt $group $together) (not $v.rdma.resource) -}}
it needs RDMA for a group of more than {{ $together }} ranks, and rdma.resource is not set
{{- else if and $v.serve.enable_dbo (not $needs.overlaps) -}}
it carries one batch at a time, and serve.enable_dbo needs two
{{- else if and $v.serve.deterministic (not $needs.deterministic) -}}
its sums depend on the placement or on timing, which serve.deterministic rules out
{{- end -}}
{{- end }}

{{/* What the schema cannot say. */}}
{{- define "moray.check" -}}
{{- $v := .Values -}}
{{- $layout := include "moray.layout" . | fromJson -}}
{{- $transport := $v.serve.all2all_backend | default "auto" -}}
{{- if not $v.image.repository -}}
{{- fail "image.repository is required: Moray is on no public registry, so build deploy/Dockerfile and push it to yours" -}}
{{- end -}}
{{- if not $v.serve.model -}}
{{- fail "serve.model is required: a Hub id, or a folder on a volume" -}}
{{- end -}}
{{- if eq $v.serve.device "cpu" -}}
  {{- if not (has ($v.serve.moe_backend | default "auto") (list "auto" "torch")) -}}
  {{- fail (printf "serve.moe_backend %s needs GPUs, and serve.device is cpu" $v.serve.moe_backend) -}}
  {{- end -}}
  {{- if lt (float64 ($v.serve.gpus_per_rank | default 1)) 1.0 -}}
  {{- fail "serve.gpus_per_rank needs GPUs, and serve.device is cpu" -}}
  {{- end -}}
{{- else if eq (toString $v.serve.dtype) "float32" -}}
{{- fail "serve.dtype float32 runs on CPUs only" -}}
{{- end -}}
{{- if ne $transport "auto" -}}
  {{- with include "moray.obstacle" (list . $transport) -}}
  {{- fail (printf "serve.all2all_backend %s cannot run: %s" $transport .) -}}
  {{- end -}}
{{- end -}}
{{- range $kind, $amounts := $v.worker.resources -}}
  {{- if hasKey $amounts $v.worker.gpuResource -}}
  {{- fail (printf "worker.resources.%s must not name %s: the GPUs follow from the parallel sizes" $kind $v.worker.gpuResource) -}}
  {{- end -}}
{{- end -}}
{{- if and (eq $v.cache.kind "claim") (ne $v.cache.accessMode "ReadWriteMany") (or (gt (int $layout.pods) 1) (eq $v.upgradeStrategy "NewCluster")) -}}
{{- fail "cache.accessMode must be ReadWriteMany, unless there is one worker pod and upgradeStrategy is InPlace" -}}
{{- end -}}
{{- range $kind := list "existingClaim" "hostPath" -}}
  {{- if ne (eq $v.cache.kind $kind) (not (empty (get $v.cache $kind))) -}}
  {{- fail (printf "cache.%s and cache.kind: %s go together" $kind $kind) -}}
  {{- end -}}
{{- end -}}
{{- range $name, $secret := $v.secrets -}}
  {{- if and $secret.value $secret.existingSecret -}}
  {{- fail (printf "secrets.%s takes a value or an existingSecret, not both" $name) -}}
  {{- end -}}
{{- end -}}
{{- if and $v.secrets.apiKey.value (eq $v.secrets.apiKey.value $v.secrets.adminKey.value) -}}
{{- fail "secrets.adminKey must differ from secrets.apiKey" -}}
{{- end -}}
{{- end }}
