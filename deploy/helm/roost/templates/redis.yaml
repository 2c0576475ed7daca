{{- if .Values.redis.enabled }}
{{- $redis := list $ "redis" }}
{{- $name := printf "%s-redis" (include "roost.name" .) }}
{{- $tls := include "roost.redisTls" . }}
{{- $persistence := .Values.redis.persistence }}
{{- if not $persistence.existingClaim }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- include "roost.metadata" $redis | nindent 2 }}
spec:
  accessModes: [ReadWriteOnce]
  {{- with $persistence.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ $persistence.size }}}
---
{{- end }}
apiVersion: v1
kind: Service
metadata: {{- include "roost.metadata" $redis | nindent 2 }}
spec:
  selector: {{- include "roost.selector" $redis | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
---
# Unlike a Deployment, this never has two pods that write to one volume.
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "roost.metadata" $redis | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ $name }}
  # Or an upgrade could not replace a pod that was never ready.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "roost.selector" $redis | nindent 6 }}
  template:
    metadata: {{- include "roost.podMetadata" $redis | nindent 6 }}
    spec:
      {{- include "roost.podSettings" . | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: redis
          image: {{ quote .Values.redis.image }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          # The settings go by stdin, as the password must not be in a command line.
          command:
            - sh
            - -c
            - |
              case $PASSWORD in "" | *[!A-Za-z0-9._~-]*)
                echo "redis-password goes into a URL: use only letters, digits and ._~-" >&2
                exit 2
              esac
              rm -f /tmp/redis.sock
              exec redis-server - <<END
              bind $POD_IP
              {{- if $tls }}
              port 0
              tls-port 6379
              tls-cert-file /etc/roost/tls/cert.pem
              tls-key-file /etc/roost/tls/key.pem
              tls-auth-clients no
              {{- end }}
              unixsocket /tmp/redis.sock
              requirepass $PASSWORD
              dir /data
              appendonly yes
              appendfsync always
              save ""
              set-proc-title no
              END
          env:
            {{- include "roost.podIp" . | nindent 12 }}
            - name: PASSWORD
              {{- include "roost.redisPassword" . | nindent 14 }}
          ports:
            - {name: redis, containerPort: 6379}
          # It listens while it loads its files, so a long load is not cut short. Clients wait.
          # With TLS, it would log an error for each probe of its port.
          readinessProbe:
            exec: {command: [sh, -c, test -S /tmp/redis.sock]}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            tcpSocket: {port: redis}
            initialDelaySeconds: 30
            periodSeconds: 30
            timeoutSeconds: 10
          resources: {{- toYaml .Values.redis.resources | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            {{- if $tls }}
            - {name: tls, mountPath: /etc/roost/tls, readOnly: true}
            {{- end }}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: {{ $persistence.existingClaim | default $name | quote }}}
        - {name: tmp, emptyDir: {}}
        {{- if $tls }}
        - name: tls
          secret:
            secretName: {{ include "roost.secret" . | quote }}
            items: [{key: cert.pem, path: cert.pem}, {key: key.pem, path: key.pem}]
        {{- end }}
{{- end }}
