# All that `launcher` needs. Training pods need nothing: they never talk to the API.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: elastic-launcher-submitter
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, get, patch, delete]
  # A run's Job owns these two, so Kubernetes deletes them with it.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [create]
  # `patch` labels the pod of a node that is set aside, so that its replacement avoids that machine.
  # Runs work without it.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, patch]
  # To say why nodes are not running.
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
---
# For submitting from a pod or from CI. People get a RoleBinding of their own.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: elastic-launcher-submitter
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: elastic-launcher-submitter
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: elastic-launcher-submitter
subjects:
  - kind: ServiceAccount
    name: elastic-launcher-submitter
