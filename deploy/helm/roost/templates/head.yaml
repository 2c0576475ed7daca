{{- $head := list $ "head" }}
apiVersion: v1
kind: Service
metadata:
  {{- include "roost.metadata" $head | nindent 2 }}
  annotations: {{- toYaml .Values.head.service.annotations | nindent 4 }}
spec:
  type: {{ .Values.head.service.type }}
  # Nodes reach the head by this name too, and a slow probe must not cut them off.
  publishNotReadyAddresses: true
  selector: {{- include "roost.selector" $head | nindent 4 }}
  ports:
    - {name: grpc, port: {{ .Values.head.port }}, targetPort: {{ .Values.head.port }}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "roost.metadata" $head | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "roost.selector" $head | nindent 6 }}
  template: {{- include "roost.headTemplate" . | nindent 4 }}
