# The relay apart from its service: one replica is active, and the other stands by on another node.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: orders-relay
spec:
  replicas: 2
  selector:
    matchLabels: { app: orders-relay }
  template:
    metadata:
      labels: { app: orders-relay }
    spec:
      automountServiceAccountToken: false
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: orders-relay }
      containers:
        - name: outbox-relay
          image: outbox-relay:0.1.0
          env:
            - { name: OUTBOX_SERVICE, value: orders }
            - { name: OUTBOX_HTTP, value: "0.0.0.0:9187" }
            - { name: OUTBOX_LOG_FORMAT, value: json }
            - { name: DATABASE_URL, valueFrom: { secretKeyRef: { name: orders, key: database-url } } }
            - { name: AMQP_URL, valueFrom: { secretKeyRef: { name: orders, key: amqp-url } } }
          ports:
            - { name: outbox-metrics, containerPort: 9187 }
          readinessProbe:
            httpGet: { path: /readyz, port: 9187 }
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
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: orders-relay
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: orders-relay }
