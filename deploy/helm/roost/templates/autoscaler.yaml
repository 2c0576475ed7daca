{{- $autoscaler := list $ "autoscaler" }}
{{- $name := include "roost.name" . }}
{{- $port := 6382 }}
{{- /* During an upgrade, a new head must not get its kit from the old autoscaler. */}}
{{- $ofThisImage := dict "roost.io/image" (include "roost.image" . | sha256sum | trunc 16) }}
apiVersion: v1
kind: Service
metadata: {{- include "roost.metadata" $autoscaler | nindent 2 }}
spec:
  publishNotReadyAddresses: true
  selector: {{- merge (include "roost.selector" $autoscaler | fromYaml) $ofThisImage | toYaml | nindent 4 }}
  ports:
    - {name: kits, port: {{ include "roost.kitPort" . }}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "roost.metadata" $autoscaler | nindent 2 }}
spec:
  replicas: 1
  selector:
    matchLabels: {{- include "roost.selector" $autoscaler | nindent 6 }}
  template:
    metadata: {{- merge (dict "labels" $ofThisImage) (include "roost.podMetadata" $autoscaler | fromYaml) | toYaml | nindent 6 }}
    spec:
      {{- include "roost.podSettings" . | nindent 6 }}
      serviceAccountName: {{ include "roost.serviceAccount" . | quote }}
      automountServiceAccountToken: true
      initContainers: {{- include "roost.waitForRedis" . | nindent 8 }}
      containers:
        - name: autoscaler
          {{- include "roost.container" . | nindent 10 }}
          command: [roost, autoscaler, --host=$(POD_IP), --port={{ $port }}]
          env:
            {{- include "roost.env" . | nindent 12 }}
            - {name: ROOST_ADDRESS, value: "{{ $name }}-head:{{ .Values.head.port }}"}
            - {name: ROOST_NODE_SECRET, value: {{ include "roost.secret" . | quote }}}
            - {name: ROOST_NODE_OWNER, value: v1/ConfigMap/{{ $name }}-cluster}
            {{- if kindIs "map" (include "roost.manifest" . | fromJson).networkPolicy }}
            - {name: ROOST_NODE_NETWORK_POLICY, value: applied}
            {{- end }}
            {{- include "roost.kitVariable" . | nindent 12 }}
            {{- with .Values.image.pullSecrets }}
            - {name: ROOST_NODE_PULL_SECRETS, value: {{ join "," . | quote }}}
            {{- end }}
            {{- with .Values.autoscaler.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: {{ $port }}}
            - {name: kits, containerPort: {{ include "roost.kitPort" . }}}
          {{- include "roost.probes" $port | nindent 10 }}
          resources: {{- toYaml .Values.autoscaler.resources | nindent 12 }}
          volumeMounts: {{- include "roost.mounts" . | nindent 12 }}
      volumes: {{- include "roost.volumes" . | nindent 8 }}
