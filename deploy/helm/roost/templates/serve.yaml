{{- with (include "roost.manifest" . | fromJson).servePort }}
# Apart from the head's Service, whose type may open it to the outside: this port asks for no token.
apiVersion: v1
kind: Service
metadata: {{- include "roost.metadata" (list $ "serve") | nindent 2 }}
spec:
  selector: {{- include "roost.selector" (list $ "head") | nindent 4 }}
  ports:
    - {name: http, port: {{ int . }}, targetPort: {{ int . }}}
{{- end }}
