# The probe service is stateless, so any number of replicas can share one analysis service.
apiVersion: apps/v1
kind: Deployment
metadata: {name: probe}
spec:
  replicas: 2
  selector: {matchLabels: {app: markprobe-probe}}
  template:
    metadata:
      labels: {app: markprobe-probe}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9051"}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true}
      containers:
        - name: probe
          image: markprobe
          args: [markprobe, serve, probe, --listen, "0.0.0.0:50051", --metrics, "0.0.0.0:9051",
                 --config, /etc/markprobe/markprobe.toml]
          env:
            - {name: MARKPROBE_ANALYSIS, value: "analysis:50052"}
            - {name: MARKPROBE_TOKEN, valueFrom: {secretKeyRef: {name: markprobe, key: token}}}
          ports: [{name: grpc, containerPort: 50051}, {name: metrics, containerPort: 9051}]
          resources: {requests: {cpu: 500m, memory: 512Mi}}
          startupProbe: {grpc: {port: 50051}, periodSeconds: 2, failureThreshold: 60}
          readinessProbe: {grpc: {port: 50051}, timeoutSeconds: 5}
          livenessProbe: {grpc: {port: 50051}, timeoutSeconds: 5, failureThreshold: 6}
          volumeMounts: [{name: settings, mountPath: /etc/markprobe}]
      volumes: [{name: settings, configMap: {name: markprobe}}]
---
apiVersion: v1
kind: Service
metadata: {name: probe}
spec:
  selector: {app: markprobe-probe}
  ports: [{name: grpc, port: 50051}]
