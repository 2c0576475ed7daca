{{/* What every pod's template starts from. Takes (list $ COMPONENT). */}}
{{- define "roost.podMetadata" -}}
{{- $ := first . -}}
labels: {{- merge (include "roost.selector" . | fromYaml) $.Values.podLabels | toYaml | nindent 2 }}
annotations: {{- toYaml $.Values.podAnnotations | nindent 2 }}
{{- end }}

{{- define "roost.podSettings" -}}
enableServiceLinks: false
securityContext: {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- range $key := list "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- with get $.Values $key }}
{{ $key }}: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "roost.container" -}}
image: {{ include "roost.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext: {{- toYaml .Values.securityContext | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- define "roost.redisPassword" -}}
valueFrom:
  secretKeyRef: {name: {{ include "roost.secret" . | quote }}, key: redis-password}
{{- end }}

{{- define "roost.podIp" -}}
- name: POD_IP
  valueFrom:
    fieldRef: {fieldPath: status.podIP}
{{- end }}

{{/* What a process needs in order to find the cluster. */}}
{{- define "roost.env" -}}
{{ include "roost.podIp" . }}
- {name: ROOST_HOME, value: /var/lib/roost}
- {name: ROOST_CLUSTER_ID, value: {{ include "roost.clusterId" . | quote }}}
- {name: ROOST_LOG_LEVEL, value: {{ .Values.logLevel }}}
- {name: ROOST_STOP_COMMAND, value: helm uninstall {{ .Release.Name }} -n {{ .Release.Namespace }}}
- name: ROOST_TOKEN
  valueFrom:
    secretKeyRef: {name: {{ include "roost.secret" . | quote }}, key: token}
{{- if .Values.redis.enabled }}
- name: ROOST_REDIS_PASSWORD
  {{- include "roost.redisPassword" . | nindent 2 }}
- name: ROOST_REDIS_URL
  {{- if include "roost.redisTls" . }}
  value: rediss://:$(ROOST_REDIS_PASSWORD)@{{ include "roost.name" . }}-redis:6379?ssl_ca_certs=/etc/roost/tls/ca.pem&ssl_server_name={{ urlquery .Values.tls.name }}
  {{- else }}
  value: redis://:$(ROOST_REDIS_PASSWORD)@{{ include "roost.name" . }}-redis:6379
  {{- end }}
{{- else }}
- name: ROOST_REDIS_URL
  valueFrom:
    secretKeyRef:
      name: {{ required "with redis.enabled=false, set existingSecret to a Secret that has the key redis-url" .Values.existingSecret | quote }}
      key: redis-url
{{- end }}
{{- if include "roost.tls" . }}
- {name: ROOST_TLS_CA, value: /etc/roost/tls/ca.pem}
- {name: ROOST_TLS_CERT, value: /etc/roost/tls/cert.pem}
- {name: ROOST_TLS_KEY, value: /etc/roost/tls/key.pem}
- {name: ROOST_TLS_NAME, value: {{ quote .Values.tls.name }}}
{{- else }}
- {name: ROOST_USE_TLS, value: "0"}
{{- end }}
{{- end }}

{{- define "roost.mounts" -}}
- {name: roost-home, mountPath: /var/lib/roost}
- {name: roost-tmp, mountPath: /tmp}
- {name: roost-cluster, mountPath: /etc/roost/cluster, readOnly: true}
{{- if include "roost.tls" . }}
- {name: roost-tls, mountPath: /etc/roost/tls, readOnly: true}
{{- end }}
{{- end }}

{{- define "roost.volumes" -}}
- {name: roost-home, emptyDir: {}}
- {name: roost-tmp, emptyDir: {}}
- {name: roost-cluster, configMap: {name: {{ include "roost.name" . }}-cluster}}
{{- if include "roost.tls" . }}
- name: roost-tls
  secret:
    secretName: {{ include "roost.secret" . | quote }}
    items:
      - {key: ca.pem, path: ca.pem}
      - {key: cert.pem, path: cert.pem}
      - {key: key.pem, path: key.pem}
{{- end }}
{{- end }}

{{- define "roost.waitForRedis" -}}
- name: wait-for-redis
  {{- include "roost.container" . | nindent 2 }}
  command: [python, -m, roost_cli.containers.helm, wait-for-redis]
  env: {{- include "roost.env" . | nindent 4 }}
  resources: {{- toYaml .Values.steps.resources | nindent 4 }}
  volumeMounts: {{- include "roost.mounts" . | nindent 4 }}
{{- end }}

{{/* Takes the port. Kubernetes' own gRPC probe cannot send the token. */}}
{{- define "roost.probes" -}}
{{ printf "exec python -m roost_cli.containers.health_check %v \"$POD_IP\"" . | list "sh" "-c" | include "roost.probesBy" }}
{{- end }}

{{/* Takes a command. */}}
{{- define "roost.probesBy" -}}
{{- $probe := toJson . -}}
startupProbe:
  exec: {command: {{ $probe }}}
  periodSeconds: 2
  timeoutSeconds: 10
  failureThreshold: 90
readinessProbe:
  exec: {command: {{ $probe }}}
  periodSeconds: 15
  timeoutSeconds: 10
livenessProbe:
  exec: {command: {{ $probe }}}
  initialDelaySeconds: 30
  periodSeconds: 30
  timeoutSeconds: 10
  failureThreshold: 4
{{- end }}
