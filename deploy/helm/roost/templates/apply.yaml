{{- $apply := list $ "apply" }}
{{- $hooks := "post-upgrade,post-rollback" }}
{{- $serves := (include "roost.manifest" . | fromJson).servePort }}
{{- $submits := eq (toString (include "roost.manifest" . | fromJson).kind) "RayJob" }}
{{- if or $serves $submits .Values.redis.persistence.existingClaim (not .Values.redis.enabled) }}
{{- $hooks = printf "post-install,%s" $hooks }}
{{- end }}
{{- $pod := include "roost.podSettings" . | fromYaml }}
{{- $container := include "roost.container" . | fromYaml }}
{{- $command := list "python" "-m" }}
{{- $path := list }}
{{- /* Applications are deployed by a driver, which needs the head's Python, and so its image. */}}
{{- $kit := and $serves (include "roost.headNeedsKit" .) }}
{{- if $kit }}
{{- $head := (include "roost.headTemplate" . | fromYaml).spec }}
{{- $first := first $head.containers }}
{{- $pod = merge (pick $head "securityContext" "imagePullSecrets" "serviceAccountName" "nodeSelector" "tolerations") (omit $pod "securityContext" "nodeSelector") }}
{{- $_ := set $pod "initContainers" (include "roost.prepareHead" . | fromYamlArray) }}
{{- $container = pick $first "image" "imagePullPolicy" "securityContext" "terminationMessagePolicy" }}
{{- $command = include "roost.startKit" . | fromYamlArray }}
{{- range $first.env }}{{ if eq .name "PATH" }}{{ $path = list . }}{{ end }}{{ end }}
{{- end }}
# A GCS reads the manifest only for an empty log, so this hands every later one to the cluster.
# A first install needs it too if Redis has outlived an earlier release, or it has work of its own.
{{ include "roost.stepFiles" (list $ "apply" $hooks) }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "roost.metadata" $apply | nindent 2 }}
  annotations:
    helm.sh/hook: {{ $hooks }}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  # The leader that it finds may be one that the upgrade is replacing.
  backoffLimit: 2
  ttlSecondsAfterFinished: 3600
  template:
    metadata: {{- include "roost.podMetadata" $apply | nindent 6 }}
    spec:
      {{- toYaml $pod | nindent 6 }}
      automountServiceAccountToken: false
      restartPolicy: Never
      containers:
        - name: apply
          {{- toYaml $container | nindent 10 }}
          command: {{ concat $command (list "roost_cli.containers.helm" "apply" "/etc/roost/new") | toJson }}
          env: {{- include "roost.env" . | nindent 12 }}
            {{- if $serves }}
            - {name: ROOST_ADDRESS, value: "{{ include "roost.name" . }}-head:{{ .Values.head.port }}"}
            - {name: ROOST_SERVE_HOST, value: 0.0.0.0}
            {{- end }}
            {{- if $kit }}
            {{- concat (include "roost.kitVariable" . | fromYamlArray) $path | toYaml | nindent 12 }}
            {{- end }}
          resources: {{- toYaml .Values.steps.resources | nindent 12 }}
          volumeMounts:
            {{- include "roost.mounts" . | nindent 12 }}
            - {name: new, mountPath: /etc/roost/new, readOnly: true}
            {{- if $kit }}
            - {name: roost-kit, mountPath: /opt/roost-kit}
            {{- end }}
      volumes:
        {{- include "roost.volumes" . | nindent 8 }}
        - {name: new, configMap: {name: {{ include "roost.name" . }}-apply}}
        {{- if $kit }}
        - {name: roost-kit, emptyDir: {}}
        {{- end }}
