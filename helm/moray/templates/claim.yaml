{{- if eq .Values.cache.kind "claim" -}}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "moray.name" . }}
  labels:
    {{- include "moray.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ .Values.cache.accessMode }}]
  {{- with .Values.cache.storageClass }}
  storageClassName: {{ toJson . }}
  {{- end }}
  resources:
    requests: {storage: {{ toJson .Values.cache.size }}}
{{- end }}
