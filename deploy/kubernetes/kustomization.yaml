# Requires a Secret `markprobe` with the key `token`, and both images in a registry: see docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [triton.yaml, analysis.yaml, probe.yaml]
configMapGenerator:
  - name: markprobe
    files: [markprobe.toml]
images:
  - {name: markprobe, newName: registry.example.com/markprobe, newTag: 0.1.0}
  - {name: markprobe-triton, newName: registry.example.com/markprobe-triton, newTag: 0.1.0}
