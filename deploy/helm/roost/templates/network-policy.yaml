{{- /* Takes (list $ NAME SELECTOR DIRECTIONS RULES): the cluster's own traffic and RULES pass. */}}
{{- define "roost.networkPolicy" }}
{{- $ := first . }}
{{- $rules := index . 4 | default dict }}
{{- $peers := include "roost.ownPods" $ | fromYamlArray }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "roost.metadata" (list $ (index . 1)) | nindent 2 }}
spec:
  podSelector: {{ index . 2 | toJson }}
  policyTypes: {{ index . 3 | toJson }}
  {{- if has "Ingress" (index . 3) }}
  ingress: {{ prepend ($rules.ingressRules | default list) (dict "from" $peers) | toJson }}
  {{- end }}
  {{- if has "Egress" (index . 3) }}
  egress: {{ prepend ($rules.egressRules | default list) (dict "to" $peers) | toJson }}
  {{- end }}
{{- end }}

{{- $policy := (include "roost.manifest" . | fromJson).networkPolicy }}
{{- if kindIs "map" $policy }}
{{- if include "roost.usesHostNetwork" . }}
{{- fail "a networkPolicy cannot hold for pods with hostNetwork: remove one of the two from the manifest" }}
{{- end }}
{{- $modes := dict "DenyAllIngress" (list "Ingress") "DenyAllEgress" (list "Egress") }}
{{- $denied := get $modes (toString $policy.mode) | default (list "Ingress" "Egress") }}
{{- $head := include "roost.selector" (list $ "head") | fromYaml }}
{{- include "roost.networkPolicy" (list $ "head" (dict "matchLabels" $head) $denied $policy.head) }}

{{- /* Ray's head holds these services too. They run no user's code, so their egress stays open. */}}
{{- if has "Ingress" $denied }}
{{- $services := omit $head "app.kubernetes.io/component" }}
{{- include "roost.networkPolicy" (list $ "services" (dict "matchLabels" $services) (list "Ingress") dict) }}
{{- $dashboard := include "roost.selector" (list $ "dashboard") | fromYaml }}
{{- include "roost.networkPolicy" (list $ "dashboard" (dict "matchLabels" $dashboard) (list "Ingress") $policy.head) }}
{{- end }}

{{- $workers := dict "roost.io/cluster" (include "roost.clusterId" .) "roost.io/role" "worker" }}
{{- $others := dict "matchLabels" $workers }}
{{- $named := list }}
{{- range $number, $rules := $policy.workerGroups }}
{{- $named = append $named (toString $rules.groupName) }}
{{- $group := dict "matchLabels" (merge (dict "roost.io/group" (last $named)) $workers) }}
{{- include "roost.networkPolicy" (list $ (printf "workers-%d" $number) $group $denied $rules) }}
{{- end }}
{{- with $named }}
{{- $_ := set $others "matchExpressions" (list (dict "key" "roost.io/group" "operator" "NotIn" "values" .)) }}
{{- end }}
{{- include "roost.networkPolicy" (list $ "workers" $others $denied $policy.worker) }}
{{- end }}
