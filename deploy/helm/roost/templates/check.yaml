{{- $check := list $ "check" }}
{{- $hooks := "pre-install,pre-upgrade,pre-rollback" }}
{{- $name := include "roost.name" . }}
# Roost reads the new manifest before Helm changes anything, and a mistake stops the release there.
{{ include "roost.stepFiles" (list $ "check" $hooks) }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "roost.metadata" $check | nindent 2 }}
  annotations:
    helm.sh/hook: {{ $hooks }}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  ttlSecondsAfterFinished: 3600
  template:
    metadata: {{- include "roost.podMetadata" $check | nindent 6 }}
    spec:
      {{- include "roost.podSettings" . | nindent 6 }}
      automountServiceAccountToken: false
      restartPolicy: Never
      containers:
        - name: check
          {{- include "roost.container" . | nindent 10 }}
          command: [python, -m, roost_cli.containers.helm, check, /etc/roost/new, /etc/roost/installed]
          args:
            - {{ quote .Release.Namespace }}
            {{- if include "roost.tls" . }}
            - --tls
            {{- end }}
            {{- if kindIs "map" (include "roost.manifest" . | fromJson).networkPolicy }}
            - --network-policy
            {{- end }}
          resources: {{- toYaml .Values.steps.resources | nindent 12 }}
          volumeMounts:
            - {name: new, mountPath: /etc/roost/new, readOnly: true}
            - {name: installed, mountPath: /etc/roost/installed, readOnly: true}
      volumes:
        - {name: new, configMap: {name: {{ $name }}-check}}
        - {name: installed, configMap: {name: {{ $name }}-cluster, optional: true}}
