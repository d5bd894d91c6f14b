# The base, and a MinIO for trying things out. Create the Secret `dev-store` first: see docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base, minio.yaml]
labels:
  - pairs: {app.kubernetes.io/part-of: elastic-launcher}
