{{- if .Values.dashboard.enabled }}
{{- $dashboard := list $ "dashboard" }}
{{- $service := printf "%s-dashboard" (include "roost.name" .) }}
{{- $full := printf "%s.%s" $service .Release.Namespace }}
{{- $port := int .Values.dashboard.port }}
{{- $forwarded := printf "%s://127.0.0.1:%d" (ternary "https" "http" (ne (include "roost.tls" .) "")) $port }}
apiVersion: v1
kind: Service
metadata:
  {{- include "roost.metadata" $dashboard | nindent 2 }}
  annotations: {{- toYaml .Values.dashboard.service.annotations | nindent 4 }}
spec:
  selector: {{- include "roost.selector" $dashboard | nindent 4 }}
  ports:
    - {name: web, port: {{ $port }}, targetPort: {{ $port }}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "roost.metadata" $dashboard | nindent 2 }}
spec:
  replicas: 1
  selector:
    matchLabels: {{- include "roost.selector" $dashboard | nindent 6 }}
  template:
    metadata: {{- include "roost.podMetadata" $dashboard | nindent 6 }}
    spec:
      {{- include "roost.podSettings" . | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: dashboard
          {{- include "roost.container" . | nindent 10 }}
          command:
            - roost
            - dashboard
            # Not only the pod's address: `kubectl port-forward` comes in by loopback.
            - --host=0.0.0.0
            - --port={{ $port }}
            - {{ printf "--url=%s" (.Values.dashboard.url | default $forwarded) | quote }}
            {{- $names := list $service $full (print $full ".svc") (print $full ".svc.cluster.local") }}
            {{- range concat $names .Values.dashboard.allowHosts }}
            - {{ printf "--allow-host=%s" . | quote }}
            {{- end }}
          env: {{- include "roost.env" . | nindent 12 }}
          ports:
            - {name: web, containerPort: {{ $port }}}
          {{- include "roost.probesBy" (list "python" "-m" "roost_dashboard.health_check" (toString $port)) | nindent 10 }}
          resources: {{- toYaml .Values.dashboard.resources | nindent 12 }}
          volumeMounts: {{- include "roost.mounts" . | nindent 12 }}
      volumes: {{- include "roost.volumes" . | nindent 8 }}
{{- end }}
