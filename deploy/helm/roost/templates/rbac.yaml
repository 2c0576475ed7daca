{{- $autoscaler := list $ "autoscaler" }}
{{- $name := include "roost.name" . }}
{{- if not .Values.autoscaler.serviceAccount }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "roost.metadata" $autoscaler | nindent 2 }}
automountServiceAccountToken: false
{{- end }}
{{- if .Values.rbac.create }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "roost.metadata" $autoscaler | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, list, watch, delete]
  # Some reasons for a pod's wait, such as a volume that does not mount, are only in its events.
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  # To name it as the workers' owner.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ $name }}-cluster]
    verbs: [get]
  {{- with include "roost.podGroup" . }}
  # A server-side apply names what it creates, so even that is limited to this one.
  - apiGroups: [scheduling.volcano.sh]
    resources: [podgroups]
    resourceNames: [{{ quote . }}]
    verbs: [create, get, patch, delete]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "roost.metadata" $autoscaler | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-autoscaler}
subjects:
  - kind: ServiceAccount
    name: {{ include "roost.serviceAccount" . | quote }}
    namespace: {{ quote .Release.Namespace }}
{{- end }}
