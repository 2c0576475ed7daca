{{- $gcs := list $ "gcs" }}
{{- $port := 6381 }}
# It needs no Service: everyone finds the leader's address in Redis.
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "roost.metadata" $gcs | nindent 2 }}
spec:
  replicas: {{ .Values.gcs.replicas }}
  selector:
    matchLabels: {{- include "roost.selector" $gcs | nindent 6 }}
  template:
    metadata: {{- include "roost.podMetadata" $gcs | nindent 6 }}
    spec:
      {{- include "roost.podSettings" . | nindent 6 }}
      automountServiceAccountToken: false
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "roost.selector" $gcs | nindent 14 }}
      initContainers: {{- include "roost.waitForRedis" . | nindent 8 }}
      containers:
        - name: gcs
          {{- include "roost.container" . | nindent 10 }}
          command:
            - roost
            - gcs
            - --host=$(POD_IP)
            - --port={{ $port }}
            {{- include "roost.fileArguments" . | nindent 12 }}
            {{- if .Values.prices }}
            - --prices=/etc/roost/cluster/prices.yaml
            {{- end }}
            {{- if .Values.queues }}
            - --queues=/etc/roost/cluster/queues.yaml
            {{- end }}
          env: {{- concat (include "roost.env" . | fromYamlArray) .Values.gcs.env | toYaml | nindent 12 }}
          ports:
            - {name: grpc, containerPort: {{ $port }}}
          {{- include "roost.probes" $port | nindent 10 }}
          resources: {{- toYaml .Values.gcs.resources | nindent 12 }}
          volumeMounts: {{- include "roost.mounts" . | nindent 12 }}
      volumes: {{- include "roost.volumes" . | nindent 8 }}
{{- if gt (int .Values.gcs.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "roost.metadata" $gcs | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "roost.selector" $gcs | nindent 6 }}
{{- end }}
