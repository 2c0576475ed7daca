{{/* What makes a pod the head. */}}
{{- define "roost.headEssentials" -}}
metadata:
  labels:
    {{- include "roost.selector" (list $ "head") | nindent 4 }}
    roost.io/cluster: {{ include "roost.clusterId" . | quote }}
    roost.io/role: head
  {{- if .Values.volcano.headJoinsGang }}
  {{- $labels := (include "roost.manifest" . | fromJson).labels | default dict }}
  {{- $chosen := pick $labels "volcano.sh/queue-name" "ray.io/priority-class-name" | empty | ternary "" "volcano" }}
  {{- if ne "volcano" (get $labels "ray.io/scheduler-name" | default $chosen) }}
  {{- fail "volcano.headJoinsGang needs a gang: label the manifest with ray.io/scheduler-name: volcano" }}
  {{- end }}
  annotations:
    scheduling.k8s.io/group-name: {{ include "roost.podGroup" . | required "volcano.headJoinsGang needs a manifest with metadata.name" }}
    volcano.sh/task-spec: headgroup
  {{- end }}
spec:
  # It listens on every address, for `kubectl port-forward`, and so is known by its host name.
  hostname: {{ include "roost.name" . }}-head
  restartPolicy: Always
  {{- if .Values.volcano.headJoinsGang }}
  schedulerName: volcano
  {{- end }}
{{- end }}

{{/* Not empty if the head has an image other than the services', and so gets Roost as a kit. */}}
{{- define "roost.headNeedsKit" -}}
{{- $first := (((include "roost.manifest" . | fromJson).head).spec).containers | default (list dict) | first -}}
{{- if and $first.image (ne (toString $first.image) (include "roost.image" .)) }}true{{ end -}}
{{- end }}

{{/* In place of roost.waitForRedis. The pod is not run as the services' user, so this says who it is. */}}
{{- define "roost.prepareHead" -}}
{{- $step := include "roost.waitForRedis" . | fromYamlArray | first -}}
{{- $_ := merge $step.securityContext (pick .Values.podSecurityContext "runAsNonRoot" "runAsUser" "runAsGroup" "seccompProfile") -}}
{{- $_ := set $step "command" (append (initial $step.command) "prepare-head") -}}
{{- $_ := set $step "volumeMounts" (append $step.volumeMounts (dict "name" "roost-kit" "mountPath" "/opt/roost-kit")) -}}
{{- list $step | toYaml -}}
{{- end }}

{{/* In place of `python -m`, after roost.prepareHead. */}}
{{- define "roost.startKit" -}}
{{- list "/bin/sh" "/opt/roost-kit/bootstrap" "start" "/opt/roost-kit" | toYaml -}}
{{- end }}

{{- define "roost.headContainer" -}}
{{- $kit := include "roost.headNeedsKit" . -}}
name: head
{{- if $kit }}
terminationMessagePolicy: FallbackToLogsOnError
{{- else }}
{{ include "roost.container" . }}
{{- end }}
command:
  {{- if $kit }}
  {{- include "roost.startKit" . | nindent 2 }}
  - roost_cli
  {{- else }}
  - roost
  {{- end }}
  - raylet
  - --head
  {{- if (((include "roost.manifest" . | fromJson).head).spec).hostNetwork }}
  # Its host name is then its node's, which other pods may not be able to resolve.
  - --host=$(POD_IP)
  {{- else }}
  - --host=0.0.0.0
  {{- end }}
  - --port={{ .Values.head.port }}
  {{- include "roost.fileArguments" . | nindent 2 }}
env:
  {{- include "roost.env" . | nindent 2 }}
  {{- if $kit }}
  {{- include "roost.kitVariable" . | nindent 2 }}
  {{- end }}
ports:
  - {name: grpc, containerPort: {{ .Values.head.port }}}
{{ include "roost.probes" .Values.head.port | replace "python -m" (empty $kit | ternary "python -m" "/opt/roost-kit/kit/run") }}
volumeMounts:
  {{- include "roost.mounts" . | nindent 2 }}
  {{- if $kit }}
  - {name: roost-kit, mountPath: /opt/roost-kit}
  - {name: roost-kit, mountPath: /usr/local/bin/roost, subPath: roost}
  # The site-packages of a user whom the image does not know.
  - {name: roost-user, mountPath: /.local}
  {{- else }}
  - {name: roost-user, mountPath: /home/roost}
  {{- end }}
  - {name: roost-shm, mountPath: /dev/shm}
{{- end }}

{{/* The manifest's template for the head, with Roost in its first container. */}}
{{- define "roost.headTemplate" -}}
{{- $theirs := (include "roost.manifest" . | fromJson).head | default dict -}}
{{- $spec := $theirs.spec | default dict -}}
{{- $containers := $spec.containers | default (list dict) -}}
{{- $given := first $containers -}}
{{- $ours := include "roost.headContainer" . | fromYaml -}}

{{- $container := pick $given "envFrom" "resources" "workingDir" | merge (dict) $ours -}}
{{- $_ := mergeOverwrite $container (pick $given "securityContext") -}}
{{- if $given.image -}}
{{- $_ := mergeOverwrite $container (pick $given "image" "imagePullPolicy") -}}
{{- end -}}
{{- $_ := set $container "env" (include "roost.joined" (list "name" $ours.env $given.env) | fromJsonArray) -}}
{{- $_ := set $container "volumeMounts" (include "roost.joined" (list "mountPath" $given.volumeMounts $ours.volumeMounts) | fromJsonArray) -}}

{{- $defaults := include "roost.podSettings" . | fromYaml -}}
{{- $kit := include "roost.headNeedsKit" . -}}
{{- if $kit }}{{ $_ := unset $defaults "securityContext" }}{{ end -}}
{{- $_ := set $defaults "automountServiceAccountToken" (hasKey $spec "serviceAccountName") -}}
{{- /* The pod's pause process then reaps what jobs leave behind. */ -}}
{{- $_ := set $defaults "shareProcessNamespace" (not $spec.hostPID) -}}
{{- $pod := dict "metadata" (include "roost.podMetadata" (list $ "head") | fromYaml) "spec" $defaults -}}
{{- $pullSecrets := include "roost.joined" (list "name" $spec.imagePullSecrets $defaults.imagePullSecrets) | fromJsonArray -}}
{{- $metadata := pick ($theirs.metadata | default dict) "labels" "annotations" -}}
{{- $pod = mergeOverwrite $pod (dict "metadata" $metadata "spec" $spec) (include "roost.headEssentials" . | fromYaml) -}}
{{- if and $spec.hostNetwork (eq "ClusterFirst" ($spec.dnsPolicy | default "ClusterFirst")) -}}
{{- $_ := set $pod.spec "dnsPolicy" "ClusterFirstWithHostNet" -}}
{{- end -}}

{{- $scratch := list (dict "name" "roost-user" "emptyDir" dict) (dict "name" "roost-shm" "emptyDir" (dict "medium" "Memory")) -}}
{{- if $kit }}{{ $scratch = append $scratch (dict "name" "roost-kit" "emptyDir" dict) }}{{ end -}}
{{- $_ := set $pod.spec "volumes" (concat (include "roost.volumes" . | fromYamlArray) $scratch ($spec.volumes | default list)) -}}
{{- $_ := set $pod.spec "initContainers" (concat ($spec.initContainers | default list) (include (empty $kit | ternary "roost.waitForRedis" "roost.prepareHead") . | fromYamlArray)) -}}
{{- $_ := set $pod.spec "containers" (prepend (rest $containers) $container) -}}
{{- $_ := set $pod.spec "imagePullSecrets" $pullSecrets -}}
{{- toYaml $pod -}}
{{- end }}

{{/* Takes (list KEY FIRST SECOND): FIRST, and those of SECOND whose KEY is not in it, as JSON. */}}
{{- define "roost.joined" -}}
{{- $key := first . -}}
{{- $all := list -}}
{{- $seen := list -}}
{{- range concat (index . 1 | default list) (index . 2 | default list) -}}
{{- if not (has (get . $key) $seen) -}}
{{- $all = append $all . -}}
{{- $seen = append $seen (get . $key) -}}
{{- end -}}
{{- end -}}
{{- toJson $all -}}
{{- end }}
