{{- $id := include "roost.clusterId" . }}
{{- $installed := include "roost.installed" . | fromJson }}
{{- $installedId := dig "data" "cluster-id" $id $installed }}
{{- if ne $id $installedId }}
{{- fail (printf "clusterId cannot change, as the workers and the state would be lost: set it to %s, or uninstall first" $installedId) }}
{{- end }}
{{- $tlsName := ternary .Values.tls.name "" (ne (include "roost.tls" .) "") }}
{{- if ne $tlsName (dig "data" "tls-name" $tlsName $installed) }}
{{- fail "tls cannot change, as the running workers would be cut off: leave it as it was, or uninstall first" }}
{{- end }}
# It owns the workers and the PodGroup, so Kubernetes deletes them with it.
apiVersion: v1
kind: ConfigMap
metadata: {{- include "roost.metadata" (list $ "cluster") | nindent 2 }}
data:
  cluster-id: {{ quote $id }}
  tls-name: {{ quote $tlsName }}
  redis-tls: {{ include "roost.redisTls" . | quote }}
binaryData: {{- include "roost.files" . | nindent 2 }}
