# The relay as a native sidecar (Kubernetes 1.29 or later). It starts before the service, and stops
# after it. One pod's relay is active, and the others stand by.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: orders
spec:
  replicas: 2
  selector:
    matchLabels: { app: orders }
  template:
    metadata:
      labels: { app: orders }
    spec:
      initContainers:
        - name: outbox-relay
          image: outbox-relay:0.1.0
          restartPolicy: Always
          env:
            - { name: OUTBOX_SERVICE, value: orders }
            - { name: OUTBOX_HTTP, value: "0.0.0.0:9187" }
            - { name: OUTBOX_LOG_FORMAT, value: json }
            - { name: DATABASE_URL, valueFrom: { secretKeyRef: { name: orders, key: database-url } } }
            - { name: AMQP_URL, valueFrom: { secretKeyRef: { name: orders, key: amqp-url } } }
          ports:
            - { name: outbox-metrics, containerPort: 9187 }
          # The service starts once the schema is ready.
          startupProbe:
            httpGet: { path: /readyz, port: 9187 }
            periodSeconds: 1
            failureThreshold: 600
          livenessProbe:
            httpGet: { path: /healthz, port: 9187 }
            timeoutSeconds: 5
          resources:
            requests: { cpu: 100m, memory: 64Mi }
            limits: { memory: 256Mi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
      containers:
        - name: orders
          image: orders:1.0.0
          env:
            - { name: DATABASE_URL, valueFrom: { secretKeyRef: { name: orders, key: database-url } } }
