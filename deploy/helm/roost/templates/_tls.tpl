{{/* Each of these gives "true" or nothing. An upgrade keeps what the release has, as its running
workers know no other way to reach it. */}}
{{- define "roost.tls" -}}
{{- if kindIs "bool" .Values.tls.enabled -}}
{{- ternary "true" "" .Values.tls.enabled -}}
{{- else if dig "data" "tls-name" "new" (include "roost.installed" . | fromJson) -}}
true
{{- end -}}
{{- end }}

{{/* Releases of an earlier chart have TLS for all but Redis. */}}
{{- define "roost.redisTls" -}}
{{- $installed := include "roost.installed" . | fromJson -}}
{{- if and (include "roost.tls" .) (or (not $installed) (dig "data" "redis-tls" "" $installed)) -}}
true
{{- end -}}
{{- end }}

{{/* The ConfigMap of the release that is being upgraded, as JSON. It is empty at an install. */}}
{{- define "roost.installed" -}}
{{- $found := lookup "v1" "ConfigMap" .Release.Namespace (printf "%s-cluster" (include "roost.name" .)) -}}
{{- pick $found "data" | toJson -}}
{{- end }}
