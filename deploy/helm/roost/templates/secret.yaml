{{- if not .Values.existingSecret }}
{{- $name := include "roost.secret" . }}
{{- $data := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
{{- range list "token" "redis-password" }}
{{- $_ := set $data . (get $data . | default (randAlphaNum 48 | b64enc)) }}
{{- end }}
{{- if and (include "roost.tls" .) (not (hasKey $data "key.pem")) }}
{{- $ca := genCA "roost-ca" 3650 }}
{{- $issued := genSignedCert .Values.tls.name nil (list .Values.tls.name) 3650 $ca }}
{{- $pems := dict "ca.pem" (b64enc $ca.Cert) "cert.pem" (b64enc $issued.Cert) "key.pem" (b64enc $issued.Key) }}
{{- $data = merge $pems $data }}
{{- end }}
# What is already installed is kept, so an upgrade locks nobody out.
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "roost.labels" (list $ "secret") | nindent 4 }}
data: {{- toYaml $data | nindent 2 }}
{{- else if include "roost.tls" . }}
{{- with (lookup "v1" "Secret" .Release.Namespace .Values.existingSecret).data }}
{{- if not (and (hasKey . "ca.pem") (hasKey . "cert.pem") (hasKey . "key.pem")) }}
{{- fail "TLS needs the keys ca.pem, cert.pem and key.pem in existingSecret: add them, or set tls.enabled=false to run unencrypted" }}
{{- end }}
{{- end }}
{{- end }}
