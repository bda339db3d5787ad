{{- $data := dict -}}
{{- range $name, $secret := .Values.secrets -}}
{{- with $secret.value }}{{ $_ := set $data (kebabcase $name) (b64enc .) }}{{ end -}}
{{- end -}}
{{- if $data -}}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "moray.name" . }}
  labels:
    {{- include "moray.labels" . | nindent 4 }}
data: {{ toJson $data }}
{{- end }}
