{{- $apply := list $ "apply" }}
# A GCS reads the manifest only for an empty log, so this hands every later one to the cluster.
# A first install needs it too if Redis has outlived an earlier release.
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "roost.metadata" $apply | nindent 2 }}
  annotations:
    {{- $outlives := or .Values.redis.persistence.existingClaim (not .Values.redis.enabled) }}
    helm.sh/hook: {{ if $outlives }}post-install,{{ end }}post-upgrade,post-rollback
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  # The leader that it finds may be one that the upgrade is replacing.
  backoffLimit: 2
  ttlSecondsAfterFinished: 3600
  template:
    metadata: {{- include "roost.podMetadata" $apply | nindent 6 }}
    spec:
      {{- include "roost.podSettings" . | nindent 6 }}
      automountServiceAccountToken: false
      restartPolicy: Never
      containers:
        - name: apply
          {{- include "roost.container" . | nindent 10 }}
          command: [python, -m, roost_cli.release, apply, /etc/roost/cluster]
          env: {{- include "roost.env" . | nindent 12 }}
          resources: {{- toYaml .Values.steps.resources | nindent 12 }}
          volumeMounts: {{- include "roost.mounts" . | nindent 12 }}
      volumes: {{- include "roost.volumes" . | nindent 8 }}
