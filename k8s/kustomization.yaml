# kubectl apply -n NAMESPACE -k k8s
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [base]
