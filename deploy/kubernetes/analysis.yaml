# Limited to one replica, because the store is a SQLite file.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: analysis}
spec:
  serviceName: analysis
  replicas: 1
  selector: {matchLabels: {app: markprobe-analysis}}
  template:
    metadata:
      labels: {app: markprobe-analysis}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9052"}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: analysis
          image: markprobe
          args: [markprobe, serve, analysis, --listen, "0.0.0.0:50052", --metrics, "0.0.0.0:9052"]
          env:
            - {name: MARKPROBE_HOME, value: /data}
            - {name: MARKPROBE_TOKEN, valueFrom: {secretKeyRef: {name: markprobe, key: token}}}
          ports: [{name: grpc, containerPort: 50052}, {name: metrics, containerPort: 9052}]
          resources: {requests: {cpu: "1", memory: 1Gi}}
          startupProbe: {grpc: {port: 50052}, periodSeconds: 2, failureThreshold: 60}
          readinessProbe: {grpc: {port: 50052}, timeoutSeconds: 5}
          livenessProbe: {grpc: {port: 50052}, timeoutSeconds: 5, failureThreshold: 6}
          volumeMounts: [{name: audits, mountPath: /data}]
  volumeClaimTemplates:
    - metadata: {name: audits}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 20Gi}}}
---
apiVersion: v1
kind: Service
metadata: {name: analysis}
spec:
  selector: {app: markprobe-analysis}
  ports: [{name: grpc, port: 50052}]
