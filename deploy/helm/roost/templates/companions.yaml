{{- /* A manifest often comes with the ConfigMaps that its pods mount. */}}
{{- range include "roost.objects" . | fromJsonArray }}
{{- $name := (.metadata).name | default "" | toString }}
{{- if eq (toString .kind) "Secret" }}
{{- fail (printf "the cluster file is kept in a ConfigMap, so take the Secret %s out of it, and apply that with kubectl" $name) }}
{{- end }}
{{- if and $name (eq (toString .kind) "ConfigMap") }}
{{- $there := lookup "v1" "ConfigMap" $.Release.Namespace $name }}
{{- if or (not $there) (eq $.Release.Name (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $there)) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ quote $name }}
  namespace: {{ quote $.Release.Namespace }}
  labels: {{- include "roost.labels" (list $ "companion") | nindent 4 }}
data: {{ .data | default dict | toJson }}
binaryData: {{ .binaryData | default dict | toJson }}
{{- end }}
{{- end }}
{{- end }}
