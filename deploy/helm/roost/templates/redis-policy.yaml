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
        - podSelector:
            matchLabels: {{- omit (include "roost.selector" $redis | fromYaml) "app.kubernetes.io/component" | toYaml | nindent 14 }}
        # The workers.
        - podSelector:
            matchLabels:
              roost.io/cluster: {{ include "roost.clusterId" . | quote }}
        {{- with $policy.from }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
