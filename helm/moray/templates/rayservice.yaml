{{- include "moray.check" . -}}
{{- $cluster := include "moray.cluster" . -}}
{{- $inPlace := eq .Values.upgradeStrategy "InPlace" -}}
apiVersion: ray.io/v1
kind: RayService
metadata:
  {{- /* Told not to make new clusters, KubeRay ignores changes to pods. Under a new name, Helm replaces the whole. */}}
  name: {{ include "moray.name" . }}{{ if $inPlace }}-{{ sha256sum $cluster | trunc 8 }}{{ end }}
  labels:
    {{- include "moray.labels" . | nindent 4 }}
spec:
  upgradeStrategy:
    type: {{ ternary "None" "NewCluster" $inPlace }}
  excludeHeadPodFromServeSvc: true
  serveConfigV2: |
    {{- include "moray.serveConfig" . | nindent 4 }}
  rayClusterConfig:
    {{- $cluster | nindent 4 }}
