{{/* Short enough for a suffix. A Service's name has no dot, and starts with a letter. */}}
{{- define "roost.name" -}}
{{- $name := .Release.Name -}}
{{- if or (gt (len $name) 34) (not (regexMatch "^[a-z][-a-z0-9]*$" $name)) -}}
{{- $name = printf "r%s-%s" ($name | replace "." "-" | trunc 26) (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- contains "roost" $name | ternary $name (printf "%s-roost" $name) -}}
{{- end }}

{{/* Not random: however the chart is rendered, an autoscaler must find the earlier workers. */}}
{{- define "roost.clusterId" -}}
{{- $place := printf "%s/%s" .Release.Namespace .Release.Name | sha256sum | trunc 8 -}}
{{- .Values.clusterId | default (printf "%s-%s" (include "roost.name" .) $place) -}}
{{- end }}

{{- define "roost.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* Where pods get Roost: the autoscaler's Service. */}}
{{- define "roost.kitPort" }}6383{{ end }}
{{- define "roost.kitVariable" -}}
- {name: ROOST_KIT_ADDRESS, value: "{{ include "roost.name" . }}-autoscaler:{{ include "roost.kitPort" . }}"}
{{- end }}

{{- define "roost.secret" -}}
{{ .Values.existingSecret | default (include "roost.name" .) }}
{{- end }}

{{- define "roost.serviceAccount" -}}
{{ .Values.autoscaler.serviceAccount | default (printf "%s-autoscaler" (include "roost.name" .)) }}
{{- end }}

{{/* The peers, for a NetworkPolicy, that are the chart's pods and the workers. */}}
{{- define "roost.ownPods" -}}
- podSelector:
    matchLabels: {{- omit (include "roost.selector" (list $ "any") | fromYaml) "app.kubernetes.io/component" | toYaml | nindent 6 }}
- podSelector:
    matchLabels:
      roost.io/cluster: {{ include "roost.clusterId" . | quote }}
{{- end }}

{{/* These three take (list $ COMPONENT). */}}
{{- define "roost.selector" -}}
app.kubernetes.io/name: roost
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "roost.labels" -}}
{{- $ := first . -}}
{{ include "roost.selector" . }}
app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $.Release.Service }}
helm.sh/chart: {{ printf "%s-%s" $.Chart.Name $.Chart.Version | replace "+" "_" }}
{{- end }}

{{- define "roost.metadata" -}}
name: {{ include "roost.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "roost.labels" . | nindent 2 }}
{{- end }}
