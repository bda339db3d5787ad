{{- /* KubeRay makes a Service too, but that one comes and goes with the RayService. */ -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "moray.name" . }}
  labels:
    {{- include "moray.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "moray.selector" . | nindent 4 }}
    app.kubernetes.io/component: worker
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: serve}
