{{- define "roost.clusterText" -}}
{{- $ours := printf "${1}image: %s\n${1}imagePullPolicy: %s" (include "roost.image" . | quote) .Values.image.pullPolicy -}}
{{ .Values.cluster | default (regexReplaceAll "(?m)^( +)image: roost$" (.Files.Get "files/cluster.yaml") $ours) }}
{{- end }}

{{/* A ConfigMap's binaryData, which keeps the files byte for byte. */}}
{{- define "roost.files" -}}
cluster.yaml: {{ include "roost.clusterText" . | b64enc | quote }}
{{- with .Values.prices }}
prices.yaml: {{ b64enc . | quote }}
{{- end }}
{{- with .Values.queues }}
queues.yaml: {{ b64enc . | quote }}
{{- end }}
{{- with .Values.pick }}
pick: {{ b64enc . | quote }}
{{- end }}
{{- end }}

{{/*
Takes (list $ STEP HOOKS): a step's own copy of the files. The release's is not yet changed before
an upgrade, and a kubelet may still have the old one cached after it.
*/}}
{{- define "roost.stepFiles" -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "roost.metadata" (initial .) | nindent 2 }}
  annotations:
    helm.sh/hook: {{ last . }}
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
binaryData: {{- include "roost.files" (first .) | nindent 2 }}
{{- end }}

{{- define "roost.fileArguments" -}}
- --cluster=/etc/roost/cluster/cluster.yaml
{{- with .Values.pick }}
- {{ printf "--pick=%s" . | quote }}
{{- end }}
{{- end }}

{{/* Every object in the file, as JSON. Roost itself reports what is wrong with them. */}}
{{- define "roost.objects" -}}
{{- $objects := list -}}
{{- $text := include "roost.clusterText" . -}}
{{- if contains "\x00" $text -}}
{{- fail "Helm cannot read the cluster file, which seems to be UTF-16: save it as UTF-8" -}}
{{- end -}}
{{- range regexSplit "(?m)^---" (trimPrefix "\ufeff" $text) -1 -}}
{{- $document := fromYaml . -}}
{{- range kindIs "slice" $document.items | ternary $document.items (list $document) -}}
{{- if kindIs "map" . }}{{ $objects = append $objects . }}{{ end -}}
{{- end -}}
{{- end -}}
{{- toJson $objects -}}
{{- end }}

{{/* The cluster's name, labels and head's pod template, as JSON, or {} if the file has none. */}}
{{- define "roost.manifest" -}}
{{- $found := dict -}}
{{- $number := 0 -}}
{{- range $object := include "roost.objects" . | fromJsonArray -}}
{{- $spec := $object -}}
{{- range list "spec" "jobTemplate" "rayClusterSpec" "rayClusterConfig" -}}
{{- if and (kindIs "map" $spec) (hasKey $spec .) }}{{ $spec = get $spec . }}{{ end -}}
{{- end -}}
{{- if and (kindIs "map" $spec) (kindIs "map" $spec.headGroupSpec) -}}
{{- $number = add1 $number -}}
{{- $name := ($object.metadata).name -}}
{{- if and (not $found) (has $.Values.pick (list "" $name (toString $number))) -}}
{{- $found = dict "name" $name "labels" ($object.metadata).labels "head" $spec.headGroupSpec.template -}}
{{- $_ := set $found "kind" $object.kind -}}
{{- $_ := set $found "networkPolicy" $spec.networkPolicy -}}
{{- if eq (toString $object.kind) "RayService" -}}
{{- $http := ($object.spec.serveConfigV2 | default "" | toString | fromYaml).http_options -}}
{{- $_ := set $found "servePort" (($http).port | default 8000) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- toJson $found -}}
{{- end }}

{{- define "roost.podGroup" -}}
{{- with (include "roost.manifest" . | fromJson).name }}ray-{{ . }}-pg{{ end -}}
{{- end }}

{{/* Not empty if a pod of the file is on its node's network, where no pod selector matches it. */}}
{{- define "roost.usesHostNetwork" -}}
{{- if contains "\"hostNetwork\":true" (include "roost.objects" .) }}true{{ end -}}
{{- end }}
