apiVersion: apps/v1
kind: StatefulSet
metadata: {name: triton}
spec:
  serviceName: triton
  replicas: 2
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: markprobe-triton}}
  template:
    metadata: {labels: {app: markprobe-triton}}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: triton
          image: markprobe-triton
          args: [tritonserver, --model-repository=/models, --grpc-address=0.0.0.0, --grpc-port=8001,
                 --allow-http=false, --allow-metrics=false]
          # With `cuda`, the model fails to load if no GPU is usable.
          env: [{name: MARKPROBE_LAB_DEVICE, value: cuda}]
          ports: [{name: grpc, containerPort: 8001}]
          resources:
            requests: {cpu: "2", memory: 6Gi, nvidia.com/gpu: "1"}
            limits: {nvidia.com/gpu: "1"}
          # The first start downloads the model.
          startupProbe: {grpc: {port: 8001}, periodSeconds: 10, failureThreshold: 180}
          readinessProbe: {grpc: {port: 8001}, timeoutSeconds: 5}
          livenessProbe: {grpc: {port: 8001}, timeoutSeconds: 5, failureThreshold: 6}
          volumeMounts:
            - {name: models, mountPath: /cache}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
  volumeClaimTemplates:
    - metadata: {name: models}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 20Gi}}}
---
apiVersion: v1
kind: Service
metadata: {name: triton}
spec:
  clusterIP: None
  selector: {app: markprobe-triton}
  ports: [{name: grpc, port: 8001}]
---
# Triton has no authentication, so ingress is restricted to the probe pods.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: triton}
spec:
  podSelector: {matchLabels: {app: markprobe-triton}}
  ingress:
    - from: [{podSelector: {matchLabels: {app: markprobe-probe}}}]
