{{- $policy := .Values.redis.networkPolicy }}
{{- if and .Values.redis.enabled $policy.enabled (or $policy.from (not (include "roost.usesHostNetwork" .))) }}
{{- $redis := list $ "redis" }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "roost.metadata" $redis | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "roost.selector" $redis | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: redis
      from:
        {{- include "roost.ownPods" . | nindent 8 }}
        {{- with $policy.from }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
